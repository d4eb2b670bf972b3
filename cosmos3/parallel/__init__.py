"""Processes that work on one clip, over `torch.distributed`. The splits are applied to the model from outside."""
