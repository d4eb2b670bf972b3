"""tiny-sim is tiny-world, trained further into a causal model with the layout of Sim-Bimanual.

It takes the same rows, and walls stop the shape. A 64x64 image decides the colour, shape and place. Without one, the
prompt's colour and shape start in the centre. It ignores the words for motion. A chunk has 4 frames, and the history
holds the first latent frame and the newest two. So colour and shape hold, but small errors of position add up until a
wall takes them away.
"""

# This package trains and measures it.
