"""`cosmos3 tune`."""
