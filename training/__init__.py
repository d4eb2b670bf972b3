"""Trains and measures `tiny-world`, the built-in model. Not part of the installed package."""
