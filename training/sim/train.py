"""Train tiny-sim from tiny-world. Run it again after an interruption and it continues where it stopped."""

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer
from transformers import AutoTokenizer

from training.checkpoint import CHECKPOINT as TINY_WORLD
from training.loop import Plan
from training.sim.checkpoint import CHECKPOINT, LOWER_CASE_TEMPLATE, write_checkpoint
from training.sim.episodes import load_episodes
from training.sim.flow import train_generator


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training.sim.train", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/tiny-sim"), help="progress; delete it to start anew")
    parser.add_argument("--out", type=Path, default=CHECKPOINT, help="where the checkpoint is written")
    parser.add_argument("--base", type=Path, default=TINY_WORLD, help="the checkpoint to start from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--paths", type=int, default=1000, help="how many episodes to simulate")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    args = parser.parse_args(argv)

    args.work.mkdir(parents=True, exist_ok=True)
    vae = AutoencoderKLWan.from_pretrained(TINY_WORLD / "vae", torch_dtype=torch.float32)
    model = Cosmos3OmniTransformer.from_pretrained(args.base / "transformer", torch_dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(TINY_WORLD / "text_tokenizer")
    tokenizer.chat_template = LOWER_CASE_TEMPLATE
    data = load_episodes(vae, args.paths, args.seed, args.work / "episodes.pt")
    plan = Plan(args.steps, args.learning_rate, args.seed)
    train_generator(model, tokenizer, data, plan, args.work / "generator.pt")
    write_checkpoint(model, args.steps, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Denormal gradients slow a CPU several times over.
    main()
