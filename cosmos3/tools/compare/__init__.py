"""`cosmos3 compare`."""
