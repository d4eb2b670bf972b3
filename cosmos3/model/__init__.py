"""The two-tower transformer. It needs torch alone."""
