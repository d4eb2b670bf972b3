"""Let the model steer the simulator: observe, take half of the chunk, observe again. Usage: closed_loop.py [MODEL]"""

import sys
from pathlib import Path

import torch

from cosmos3 import Cosmos3Pipeline

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from training.scenes import Scene, push, render

pipe = Cosmos3Pipeline.from_pretrained(*sys.argv[1:])
rollout = pipe.rollout("A red ball moves right.", domain_name="pusht", image_size=256, num_inference_steps=12, seed=0)
position = torch.tensor([13.0, 30.0])
for _ in range(3):
    observation = render(Scene("red", "ball", position[None]))[0]
    actions = rollout.act(observation)
    position = push(position, torch.from_numpy(actions[:8]))[-1]
    print(f"The ball is at x={position[0]:.1f} y={position[1]:.1f}")

first, *rest = rollout.predicted_video()
first.save("expected.gif", append_images=rest, duration=80, loop=0)
print("expected.gif")
