"""`Cosmos3Pipeline`, and what it shares with the other entry points."""
