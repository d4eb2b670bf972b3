"""Trains and measures `tiny-sim`, the built-in causal model: tiny-world taught to follow actions frame by frame."""
