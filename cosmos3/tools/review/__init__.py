"""Deciding which clips of a batch to keep: by eye, by the reasoner, or by any function."""
