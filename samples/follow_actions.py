"""Give the same pushes to the model and to the simulator, and compare. Usage: follow_actions.py [MODEL]"""

import random
import sys
from functools import partial
from pathlib import Path

import torch

from cosmos3 import Cosmos3Pipeline

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from training.checker import track
from training.scenes import COLOURS, SHAPES, Scene, random_pushes, render

CLIPS = 6

pipe = Cosmos3Pipeline.from_pretrained(*sys.argv[1:])
pipe.set_progress_bar_config(disable=True)
push = partial(pipe, mode="forward_dynamics", domain_name="pusht", image_size=256, num_inference_steps=12)
rng = random.Random("follow actions")
distances = []
for seed in range(CLIPS):
    scene = Scene(rng.choice(list(COLOURS)), rng.choice(SHAPES), random_pushes(rng))
    truth = render(scene)
    # The prompt says nothing of the motion, so only the actions can.
    prompt = f"Push the {scene.colour} {scene.shape}."
    out = push(prompt, image=truth[0], actions=scene.actions, seed=seed, output_type="pt")
    path = track(truth)
    distances.append([(guess - path).norm(dim=1).mean() for guess in (track(out.video.cpu()), path[:1])])

predicted, still = torch.tensor(distances).mean(0)
print(f"Mean distance from the simulator over {CLIPS} clips: {predicted:.1f} px. Standing still: {still:.1f} px.")
print(out.save("followed.mp4"))
