"""Train tiny-world from nothing. Run it again after an interruption and it continues where it stopped."""

import argparse
from pathlib import Path

import torch

from training.checkpoint import CHECKPOINT, build_pipeline, write_checkpoint
from training.dataset import load_dataset
from training.flow import train_transformer
from training.loop import Plan
from training.vae import train_vae


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training.train", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/tiny-world"), help="progress; delete it to start anew")
    parser.add_argument("--out", type=Path, default=CHECKPOINT, help="where the checkpoint is written")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vae-steps", type=int, default=4500)
    parser.add_argument("--clips-per-label", type=int, default=56)
    parser.add_argument("--transformer-steps", type=int, default=5400)
    args = parser.parse_args(argv)

    args.work.mkdir(parents=True, exist_ok=True)
    vae = train_vae(Plan(args.vae_steps, 4e-3, args.seed), args.work / "vae.pt")
    data = load_dataset(vae, args.clips_per_label, args.seed, args.work / "clips.pt")
    vae.register_to_config(latents_mean=data.mean.tolist(), latents_std=data.std.tolist())
    pipe = build_pipeline(vae, args.seed)
    train_transformer(pipe, data, Plan(args.transformer_steps, 3e-3, args.seed), args.work / "transformer.pt")
    write_checkpoint(pipe, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Denormal gradients slow a CPU several times over.
    main()
