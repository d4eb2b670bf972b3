"""A model for Triton Inference Server's Python backend. It is one model, so that media and text share the weights."""
