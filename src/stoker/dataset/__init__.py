"""`Dataset`, its constructors, and its scans."""
