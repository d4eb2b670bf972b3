"""Push a shape round in circles for many chunks, in constant memory. Usage: long_clip.py [MODEL]"""

import sys

import numpy as np
from PIL import Image, ImageDraw

from cosmos3 import Cosmos3Pipeline

room = Image.new("RGB", (64, 64), (24, 28, 44))
ImageDraw.Draw(room).rectangle((0, 60, 63, 63), fill=(72, 76, 88))
ImageDraw.Draw(room).circle((32, 18), 9.5, fill=(50, 200, 70))
angles = np.linspace(0, 4 * np.pi, 4 * 16, endpoint=False).reshape(4, 16)
chunks = (0.6 * np.stack([np.cos(turn), np.sin(turn)], axis=1) for turn in angles)

pipe = Cosmos3Pipeline.from_pretrained(*sys.argv[1:])
rollout = pipe.rollout("Push the green ball.", domain_name="pusht", image_size=256, num_inference_steps=12, seed=0)
print(rollout.save("long_clip.mp4", chunks, image=room))
