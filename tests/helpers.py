import json
from pathlib import Path

import av
import numpy as np
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[1]
SMALL = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 8}
SMALL_FLAGS = [f"--set={name}={value}" for name, value in SMALL.items()]
MIXED = [  # A batch. The biases end each of the caption's texts and lists at once.
    SMALL | {"name": "clip", "prompt": "A cube."},
    {"name": "answer", "model_mode": "reasoner", "prompt": "Why?", "max_new_tokens": 3},
    SMALL
    | {"name": "upsampled", "prompt": "A cube.", "num_frames": 1, "prompt_upsampling": True}
    | {"prompt_upsampler_logit_bias": {"1": 100, "60": 50}, "prompt_upsampler_presence_penalty": 0},
]


def policy(first=3, last=3, reasoner="a16"):
    return {"cosmos3_mixed_precision": {"first_steps": first, "last_steps": last, "reasoner": reasoner}}


ALL_A16 = policy(first=1000)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(checkpoint, change):
    path = checkpoint / "transformer" / "diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def decode(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def tensors_of(checkpoint):
    return {k: v for file in (checkpoint / "transformer").glob("*.safetensors") for k, v in load_file(file).items()}
