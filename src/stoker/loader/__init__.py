"""`Loader` and `TokenReader`, their loops and their ranks."""
