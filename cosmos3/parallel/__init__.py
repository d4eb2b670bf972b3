"""Processes that work on one clip, over `torch.distributed`. Only `splits` knows the model."""
