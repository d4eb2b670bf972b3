"""What `cosmos3 quantize` costs a trained reasoner: the KL divergence of its next token from the dense model's.

python -m benchmarks.divergence FOLDER [ROW ...] [--judge FILE ...]

The model is `transplant.py`'s. The prose is the Python Software Foundation's language reference, as Python ships it for
`help()`: half of its paragraphs calibrate, and the others judge, as does each FILE. FOLDER keeps the checkpoints, about
300 MB each, and later runs use them again.
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import transplant
from benchmarks.quality import cosmos3, load
from cosmos3.checkpoint.names import linear_places
from cosmos3.engine.cache import PagedReasoner, Segment, blocks_for
from cosmos3.engine.text.language import Language, positions_of
from cosmos3.quant.nvfp4 import Nvfp4Linear
from cosmos3.quant.precision import A16, NATIVE, Precision
from cosmos3.runtime.model import Model
from cosmos3.tools.metrics import Estimate

ROWS = {  # The characters of calibration text, and the flags.
    "plain": (36_000, "--format nvfp4"),
    "gptq": (36_000, "--format nvfp4 --gptq"),
    "smoothed": (36_000, "--format nvfp4 --gptq --smoothing"),
    "smoothed-mixed": (36_000, "--format nvfp4 --gptq --smoothing --max-size {a_fifth_more}"),
    "gptq-little-text": (400, "--format nvfp4 --gptq"),
    "gptq-no-text": (0, "--format nvfp4 --gptq"),
    "fp8": (36_000, "--format fp8"),
}
BRIEFLY = ("--num-frames", 1, "--steps", 1, "--guidance", 1)  # The generator is not judged.
WINDOWS, WINDOW_TOKENS = 8, 256  # Of each judging text.


def reference_halves() -> tuple[str, str]:
    """Topics repeat each other, so it is the distinct paragraphs that are split. Code and tables are left out."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = sorted({" ".join(p.split()) for p in paragraphs if len(p) > 200 and not p.startswith(("  ", "+", "|"))})
    random.Random(0).shuffle(prose)
    return "\n\n".join(prose[::2]), "\n\n".join(prose[1::2])


def windows_of(model: Model, text: str) -> list[list[int]]:
    tokens = Language(model).tokenizer.encode(text).ids
    if len(tokens) < WINDOWS * WINDOW_TOKENS:
        raise SystemExit(f"A judging text needs {WINDOWS * WINDOW_TOKENS} tokens, but one has {len(tokens)}.")
    return [tokens[len(tokens) * n // WINDOWS :][:WINDOW_TOKENS] for n in range(WINDOWS)]


def last_states(model: Model, windows: list[list[int]], precision: Precision) -> Tensor:
    """`[windows, tokens, hidden]`, from the reasoner as the engine runs it for chat."""
    reasoner, chunks = PagedReasoner(model.reasoner, WINDOWS * WINDOW_TOKENS), []
    for tokens in windows:
        context = reasoner.open(tokens, blocks_for(len(tokens)), precision, None, reuse=False)
        assert context is not None
        chunks.append(Segment(context, reasoner.embed(tokens), positions_of(len(tokens), {})))
    return torch.stack(list(reasoner.run(chunks, precision, None)))


def divergence(head: Language, dense: Tensor, other: Tensor) -> str:
    """The mean over tokens, and its standard error over windows. No format quantizes the head."""
    pairs = (head.logits(pair).log_softmax(-1) for pair in torch.stack((dense, other), 1))
    return f"{Estimate(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs):.4f}"


def weight_bytes(checkpoint: Path) -> int:
    return sum(file.stat().st_size for file in (checkpoint / "transformer").glob("*.safetensors"))


def quantized(folder: Path, row: str, dense: Model) -> Path:
    if not (out := folder / row).exists():
        characters, flags = ROWS[row]
        if "--max-size" in flags:  # A fifth of the linears' bytes: this model's embeddings alone are half of its file.
            linears = sum(Nvfp4Linear.nbytes(*place.shape) for place in linear_places(dense.config).values())
            flags = flags.format(a_fifth_more=weight_bytes(quantized(folder, "plain", dense)) + linears // 5)
        (file := folder / f"{row}.txt").write_text(reference_halves()[0][:characters], "utf-8")
        cosmos3("quantize", folder / "dense", out, *flags.split(), *BRIEFLY, *(("--text", file) if characters else ()))
    return out


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--judge", nargs="+", type=Path, default=[], help="more prose to judge on")
    args = parser.parse_args()
    if not (args.folder / "dense").exists():
        transplant.write(args.folder / "dense")
    dense = load(args.folder / "dense")
    texts = {"reference": reference_halves()[1]} | {file.name: file.read_text("utf-8") for file in args.judge}
    windows = [windows_of(dense, text) for text in texts.values()]
    head, wanted = Language(dense), [last_states(dense, own, A16) for own in windows]
    llama = AutoModelForCausalLM.from_pretrained(transplant.download(), dtype=torch.float32)
    gap = (head.logits(wanted[0][:1]) - llama(torch.tensor(windows[0][:1])).logits).abs().max()
    print(f"Dense, our logits are within {gap:.1e} of transformers'.")
    print(f"| weights | MB | reference, native | {' | '.join(f'{name}, A16' for name in texts)} |", flush=True)
    for row in args.rows:
        model = load(out := quantized(args.folder, row, dense))
        runs = [
            (windows[0], wanted[0], NATIVE),
            *((own, exact, A16) for own, exact in zip(windows, wanted, strict=True)),
        ]
        cells = [divergence(head, exact, last_states(model, own, precision)) for own, exact, precision in runs]
        print(f"| {row} | {weight_bytes(out) / 1e6:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
