"""Every Triton kernel compiles, at Nano's sizes, for each generation of GPU that can run it."""

import pytest
import torch

pytest.importorskip("triton")

from kernel_rig import assembler_report, compile_launches, narrow_products, plain_cast

from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.selfcheck import moved, probe
from cosmos3.quant.kernels.variants import all_variants, paired_variants

# The most that one block may have, in KiB. sm_86 runs sm_80's code in the 99 KiB of sm_89.
SHARED_MEMORY = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
CASES = [
    (variant, capability)
    for variant in all_variants()
    for capability in (SHARED_MEMORY if variant.branches == 1 else (89, 90, 100))
    if divmod(capability, 10) >= (variant.native_format.capability if variant.native_format else (8, 0))
    and (variant.format is not Format.FP8_DYNAMIC or capability in (80, 89, 90))  # It shares most code with the others.
]
CASES += [(variant, 100) for variant in paired_variants(3, torch.bfloat16, 4096, 12288, 128) if variant.reads_paired]


@pytest.mark.parametrize(("variant", "capability"), CASES, ids=str)
def test_kernel_compiles_within_shared_memory_with_64_bit_offsets(variant, capability):
    kernels = compile_launches(capability, variant.kernel(), *moved(probe(variant, 2), torch.device("meta")))
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024
        assert not narrow_products(kernel)
        assert "mul.ftz" not in kernel.asm["ptx"]  # Decoding FP8 multiplies subnormal numbers.
    if variant.op in ("decode_matmul", "attention_8bit"):
        assert "mma" in kernels[-1].asm["ptx"]
        if capability == 90:  # There matmuls run beside other work, unless ptxas finds that it must serialise them.
            report = assembler_report(kernels[-1])
            assert "Performance Loss" not in report
            assert " 0 bytes spill stores" in report


def test_32_bit_offsets_are_noticed():
    (kernel,) = compile_launches(90, plain_cast, torch.empty(256, device="meta"), torch.float16)
    assert narrow_products(kernel)
