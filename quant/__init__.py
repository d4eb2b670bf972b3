"""Precision policies, number formats and the linear layers that run them."""
