"""Whole jobs built on the pipeline: batches, quantizing, comparing, tuning and benchmarks."""
