"""Attention and its back ends."""
