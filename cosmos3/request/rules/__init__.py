"""How each family of modes settles its fields."""
