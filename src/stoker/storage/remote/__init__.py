"""Objects in S3, Google Cloud Storage and Azure, on web servers and on the Hugging Face Hub, as files."""
