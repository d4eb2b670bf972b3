"""Scoring robot policies in a world model."""
