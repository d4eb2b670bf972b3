"""Assembles the parts into a diffusers pipeline, and writes it as a Cosmos3 checkpoint."""

import copy
import json
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, UniPCMultistepScheduler

from training.scenes import FPS, FRAMES, SIZE
from training.tokenizer import build_tokenizer
from training.transformer import build_transformer

CHECKPOINT = Path(__file__).parent.parent / "cosmos3" / "tiny_world" / "dense"
DEFAULTS = {
    "height": SIZE,
    "width": SIZE,
    "num_frames": FRAMES,
    "fps": FPS,
    "num_inference_steps": 35,
    "guidance_scale": 2.0,
    "flow_shift": 3.0,
    "add_duration_template": False,
    "add_resolution_template": False,
}


def build_pipeline(vae: AutoencoderKLWan, seed: int) -> Cosmos3OmniPipeline:
    """A pipeline around `vae` with an untrained transformer."""
    tokenizer = build_tokenizer()
    return Cosmos3OmniPipeline(
        transformer=build_transformer(len(tokenizer), seed),
        text_tokenizer=tokenizer,
        vae=vae,
        scheduler=UniPCMultistepScheduler(
            use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=DEFAULTS["flow_shift"]
        ),
        enable_safety_checker=False,
        default_use_system_prompt=False,
        use_native_flow_schedule=True,
    )


def write_checkpoint(pipe: Cosmos3OmniPipeline, folder: Path) -> None:
    rounded = copy.deepcopy(pipe)
    for model in (rounded.transformer, rounded.vae):
        for weight in model.parameters():
            weight.data = weight.data.to(torch.bfloat16)
    rounded.save_pretrained(folder)
    defaults = {"format_version": 1, "defaults": DEFAULTS}
    (folder / "cosmos3_defaults.json").write_text(json.dumps(defaults, indent=2) + "\n")
