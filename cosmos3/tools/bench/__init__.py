"""`cosmos3 bench`."""
