"""The denoising loop, and the modes, guidance and plans that feed it."""
