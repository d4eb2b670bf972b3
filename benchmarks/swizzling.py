"""How clearly trained NVFP4 scales show whether ModelOpt swizzled them, on crops of SmolLM2's 210 linears.

python -m benchmarks.swizzling
"""

import torch
from modelopt.torch.export.diffusers_utils import swizzle_nvfp4_scales
from safetensors.torch import load_file

from benchmarks import transplant
from cosmos3.checkpoint.community import SAMPLED_ROWS, swizzling_score
from cosmos3.checkpoint.quantization import quantized_tensors
from cosmos3.quant.formats import Format


def pooled(tensors: dict[str, torch.Tensor]) -> str:
    scores = torch.tensor([swizzling_score(x) for key, x in tensors.items() if key.endswith(".weight_scale")])
    return f"{scores.sum() / len(scores) ** 0.5:+.0f} ({scores.min():+.1f} to {scores.max():+.1f})"


def main() -> None:
    trained = load_file(transplant.download() / "model.safetensors")
    weights = {key.removesuffix(".weight"): x for key, x in trained.items() if key.endswith("_proj.weight")}
    print("| Columns | Flat: pooled score (range of a linear's) | Swizzled |")
    for columns in (64, 128, 576):
        tensors: dict[str, torch.Tensor] = {}
        for name, weight in weights.items():
            rows = min(len(weight) // 128 * 128, SAMPLED_ROWS)
            tensors |= quantized_tensors(name, weight[:rows, :columns], torch.ones(()), Format.NVFP4)
        flat = pooled(tensors)
        print(f"| {columns} | {flat} | {pooled(swizzle_nvfp4_scales(tensors))} |")


if __name__ == "__main__":
    main()
