"""`cosmos3 doctor`."""
