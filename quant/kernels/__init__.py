"""Triton versions of the operations in `cosmos3.quant.torch_ops`."""
