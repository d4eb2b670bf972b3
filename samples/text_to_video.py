"""Text to video, with more 16-bit steps at the start than the checkpoint asks for. Usage: text_to_video.py [MODEL]"""

import sys

from cosmos3 import Cosmos3Pipeline

pipe = Cosmos3Pipeline.from_pretrained(*sys.argv[1:])
out = pipe("A red ball moves left.", seed=0, additional_config={"cosmos3_mixed_precision": {"first_steps": 5}})
print(out.precision_trace)
print(out.save("text_to_video.mp4"))
