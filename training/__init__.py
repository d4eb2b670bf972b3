"""tiny-world has Cosmos3's architecture and checkpoint format, but knows only one coloured shape in a dark room.

Its results say nothing about NVIDIA's models. It was trained on single frames and on clips of 17 frames of 64x64 at 12
fps, in the image, video and action modes. It has no sound, transfer or chat. It samples with 35 UniPC steps, guidance 2
and flow shift 3. diffusers does not read these defaults, so give it `height`, `width` and `num_frames`.

A prompt is a colour, a shape and a motion, as in "A red ball falls." Unknown words are ignored. Beside the words in
[the first guide](../first-clip.md), it knows circle, box, slides, moves up, floats up, moves down, and drops to the
floor. Its embodiment is `pusht`, with `image_size` 256. A row is (x, y) from -1 to 1, with y downwards, and 1 moves the
shape 4 pixels.
"""

# This package trains and measures it, and is not part of the installed one.
