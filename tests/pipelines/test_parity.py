"""Our results against diffusers', and against diffusers with fake-quantized activations."""

import functools

import oracle
import pytest
import torch
from helpers import ALL_A16, policy
from oracle import CASES, relative_l2

from cosmos3.checkpoint.names import TOWERS, stored_name
from cosmos3.quant.linear import LinearGroup

SHAPES = ("a", "b", "edge")
FORMATS = ("fp8", "nvfp4", "nvfp4-mixed")
FEW_STEPS = {"num_inference_steps": 3}  # The solver takes a step of each order, and then its last.
reference = functools.cache(oracle.load)


def assert_same(ours, theirs):
    assert relative_l2(ours.latents, theirs.latents) < 1e-4
    for name in ("video", "sound", "action"):
        mine, expected = getattr(ours, name), getattr(theirs, name)
        assert (mine is None) == (expected is None)
        if expected is not None:
            assert mine.shape == expected.shape
            assert relative_l2(mine, expected) < 1e-4


@pytest.mark.parametrize(("shape", "case"), [(s, c) for s in SHAPES for c in CASES if (s, c) != ("edge", "sound")])
def test_dense_matches_diffusers(checkpoints, load, shape, case):
    path, call = checkpoints(shape) / "dense", CASES[case] | ({} if (shape, case) == ("a", "t2v") else FEW_STEPS)
    assert_same(oracle.generate(load(path), **call), oracle.generate(reference(path), **call))


@pytest.mark.parametrize("case", ["t2i", "t2v", "i2v", "v2v"])
@pytest.mark.parametrize("variant", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_all_a16_matches_diffusers_on_dequantized_weights(checkpoints, load, shape, variant, case):
    call = CASES[case] | FEW_STEPS
    ours = oracle.generate(load(checkpoints(shape) / variant), **call, additional_config=ALL_A16)
    assert_same(ours, oracle.generate(reference(checkpoints(shape) / f"{variant}-dequantized"), **call))


@pytest.mark.parametrize(
    "change",
    [
        {"condition_video_keep": "last", "video": oracle.frames(9, 50, 70)},
        {"condition_frame_indexes_vision": [0, 2]},
        {"video": oracle.frames(2, 64, 64)},
        {"video": torch.rand(6, 3, 40, 72, generator=torch.Generator().manual_seed(0))},
        {"use_system_prompt": False, "add_duration_template": False, "negative_prompt": None},
        {"guidance_scale": 1.0, "add_resolution_template": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_call_options_match_diffusers(checkpoints, load, change):
    path, call = checkpoints("b") / "dense", CASES["v2v"] | {"num_inference_steps": 3} | change
    assert_same(oracle.generate(load(path), **call), oracle.generate(reference(path), **call))


@pytest.mark.parametrize("variant", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_linear_matches_the_oracle_on_equal_inputs(checkpoints, load, shape, variant):
    """The oracle's own inputs to each linear, by its stored name, go through ours in the tower we put it in."""
    theirs = oracle.load_mixed(checkpoints(shape) / variant, lambda step: True, "native")
    seen = {}
    for name, module in theirs.transformer.layers.named_modules(prefix="layers"):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args, n=name: seen.update({n: [args[0]]}), prepend=True)
            module.register_forward_hook(lambda _, args, out, n=name: seen[n].append(out))
    oracle.generate(theirs, **CASES["t2i"] | {"num_inference_steps": 1})
    model = load(checkpoints(shape) / variant).engine.model
    for tower in TOWERS:
        for index, block in enumerate(model.blocks[tower]):
            for group_name, group in block.named_children():
                assert isinstance(group, LinearGroup)
                for position, (name, _) in enumerate(group.named_children()):
                    x, expected = seen.pop(stored_name(tower, index, f"{group_name}.{name}"))
                    assert relative_l2(group(x, native=True)[position], expected) < 1e-5
                    assert relative_l2(group(x, native=False)[position], expected) > 1e-3
    assert not seen


@pytest.mark.parametrize("variant", ["fp8", "nvfp4"])
@pytest.mark.parametrize("case", ["t2i", "t2v"])
def test_saturated_runs_reveal_the_schedule(checkpoints, load, variant, case):
    """With clipped input scales a native step is far from an A16 one, so a wrong boundary or tower shows."""
    path, tolerance = checkpoints("a", 0.1) / variant, {"fp8": 0.005, "nvfp4": 0.03}[variant]
    ours = oracle.generate(load(path), **CASES[case], guidance_rounding="separate")
    native_steps = set()
    pipes = {reasoner: oracle.load_mixed(path, native_steps.__contains__, reasoner) for reasoner in ("a16", "native")}

    def theirs(first=3, last=3, reasoner="a16"):
        native_steps.clear()
        native_steps.update(range(first, 10 - last))
        return oracle.generate(pipes[reasoner], **CASES[case])

    right = theirs()
    assert relative_l2(ours.latents, right.latents) < tolerance
    for wrong in ({"last": 2}, {"last": 4}, {"reasoner": "native"}):
        assert relative_l2(ours.latents, theirs(**wrong).latents) > 2 * tolerance

    # The first window hardly moves the end, so it is checked step by step.
    a16 = theirs(first=10)
    assert max(relative_l2(ours.steps[i], right.steps[i]) for i in range(3)) < 1e-5
    native_step = relative_l2(right.steps[3], a16.steps[3])
    assert native_step > 1e-4
    assert relative_l2(ours.steps[3], right.steps[3]) < native_step / 5


@pytest.mark.parametrize(("variant", "given"), [("fp8", policy(reasoner="native")), ("nvfp4-mixed", None)])
def test_a_native_reasoner_matches_the_oracle(checkpoints, load, variant, given):
    path = checkpoints("a", 0.1) / variant
    ours = oracle.generate(load(path), **CASES["t2i"], additional_config=given, guidance_rounding="separate")
    assert relative_l2(ours.latents, oracle.run_mixed(path, reasoner="native", **CASES["t2i"]).latents) < 0.03
    assert relative_l2(ours.latents, oracle.run_mixed(path, **CASES["t2i"]).latents) > 0.1


@pytest.mark.parametrize("variant", ["dense", *FORMATS])
def test_bfloat16_is_close_to_float32(checkpoints, load, variant):
    path, call = checkpoints() / variant, CASES["i2v"]
    narrow, wide = oracle.generate(load(path, dtype="bfloat16"), **call), oracle.generate(load(path), **call)
    assert 1e-4 < relative_l2(narrow.latents, wide.latents) < {"dense": 0.04, "fp8": 0.06}.get(variant, 0.25)
