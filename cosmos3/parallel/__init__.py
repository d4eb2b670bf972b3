"""Processes that work on one clip, over `torch.distributed`. Nothing here knows the model; `cosmos3.split` does."""
