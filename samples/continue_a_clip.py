"""Make a clip, then start again from its first frame and from its first five. Usage: continue_a_clip.py [MODEL]"""

import sys

from cosmos3 import Cosmos3Pipeline

pipe = Cosmos3Pipeline.from_pretrained(*sys.argv[1:])
prompt = "A blue square moves right."
frames = pipe(prompt, seed=0).video
print(pipe(prompt, image=frames[0], seed=1).save("image_to_video.mp4"))
print(pipe(prompt, video=frames[:5], seed=2).save("video_to_video.gif"))
