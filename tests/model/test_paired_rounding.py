"""Paired rounding in the generator, against a plain restatement of its three steps."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, Packing, PassPlan
from cosmos3.model.graphs import CompiledGenerator
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter, Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream
from cosmos3.pipelines.guidance import Guidance
from cosmos3.quant import ops, torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.selfcheck import values_of
from cosmos3.quant.precision import A16, NATIVE, Pairing, Precision
from cosmos3.quant.registry import LINEARS

CPU, FORMATS = torch.device("cpu"), [Format.FP8, Format.INT8, Format.NVFP4]
CONFIG = ModelConfig(64, 128, 2, 2, 1, 32, rope_axes_dim=(6, 5, 5), latent_channel=4)


def generator_in(fmt, **others):
    torch.manual_seed(0)
    shapes = {name: (group, shape) for group, own in CONFIG.linear_shapes.items() for name, shape in own.items()}
    formats = dict.fromkeys(shapes, fmt) | others
    blocks = [Block(CONFIG, "generator", formats) for _ in range(CONFIG.num_hidden_layers)]
    for block in blocks:
        tensors = block.state_dict()
        for name, (group, (inputs, outputs)) in shapes.items():
            stored = LINEARS[formats[name]].pack(torch.randn(outputs, inputs) / inputs**0.5, torch.tensor(16.0))
            tensors |= {f"{group}.{name}.{key}": value for key, value in stored.items()}
        block.assign(tensors)
    return Generator(CONFIG, Heads(CONFIG).place(CPU, torch.float32), blocks)


def request(kind="guided", seed=0):
    """Its branches, all paired."""
    torch.manual_seed(seed)
    video, control = (Stream("vision", torch.randn(1, 4, 3, 6, 10), 24.0, clean) for clean in ((), (0, 1, 2)))
    prompt, negative = (PromptKV(*(tuple(torch.randn(2, length, 1, 32)) for _ in "kv")) for length in (2, 3))
    streams = [video] if kind in ("guided", "unguided") else [control, video]
    branches = [Branch(streams, prompt, 500, feedback=1 / (11 + seed))]
    if kind in ("control", "three"):
        branches.append(Branch([video], prompt, 500, paired=True))
    if kind in ("guided", "three"):
        branches.append(Branch(streams, negative, 500, paired=True))
    return branches


def separate(branches):
    return [replace(branch, paired=False) for branch in branches]


@torch.no_grad()
def velocities(generator, branches, precision=NATIVE, rows=2**14, lora=None):
    return torch.stack([own[-1] for own in generator.evaluate(branches, PassPlan(precision), rows, lora)])


def distance(x, y):
    return float((x - y).norm() / y.norm())


def guided(velocity):
    return velocity[-1] + 6 * (velocity[0] - velocity[-1])


def adapter():
    torch.manual_seed(1)
    shapes = CONFIG.linear_shapes
    block = {
        group: {name: Adapter(torch.randn(2, shapes[group][name][0]) / 8, torch.randn(shapes[group][name][1], 2) / 4)}
        for group, name in (("qkv", "q"), ("up", "gate"), ("down", "down"))
    }
    return Lora([], [block, {}], None)


@pytest.mark.parametrize("feedback", [0, 0.25])
@pytest.mark.parametrize("fmt", FORMATS)
def test_a_linear_rounds_the_mean_and_the_half_difference(fmt, feedback):
    def rounded(x):
        return values_of(ops.quantize(x, linear.input_format()))

    linear = next(iter(generator_in(fmt).blocks[0].up))
    c, u = torch.randn(2, 7, 64).mul(64).round().div(64)  # Their sums are exact.
    mean, half = (c + u) / 2, (c - u) / 2
    half += feedback * (mean - rounded(mean))
    mean, half = (rounded(x) @ linear.decode(slice(None), torch.float32).T for x in (mean, half))
    result = linear(torch.stack((c, u), 1).flatten(0, 1), native=True, pairing=Pairing(2, feedback))
    torch.testing.assert_close(result, torch.stack((mean + half, mean - half), 1).flatten(0, 1))


@pytest.mark.parametrize("guidance", [Guidance(1, 6), Guidance(1, 1.5), Guidance(2, 1), Guidance(1.5, 3)], ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_the_error_of_the_mean_cancels_in_the_guided_result(fmt, guidance):
    def error(feedback):
        result = linear(x, native=True, pairing=Pairing(guidance.passes, feedback))
        return distance(combined(result), combined(linear(x)))

    def combined(y):
        return guidance.combine([[own] for own in y.unflatten(0, (-1, guidance.passes)).unbind(1)])[0]

    linear = next(iter(generator_in(fmt).blocks[0].up))
    x = (torch.randn(50, 1, 64) + 0.001 * torch.randn(50, guidance.passes, 64)).flatten(0, 1)
    assert error(guidance.feedback) < 0.25 * error(0)


@pytest.mark.parametrize("scale", [0, 0.5, 0.9])
def test_weak_guidance_feeds_no_error_back(scale):
    assert Guidance(1, scale).feedback == 0


@pytest.mark.parametrize("branches", [1, 2, 3])
@pytest.mark.parametrize("fmt", [*FORMATS, Format.FP8_DYNAMIC])
def test_rounding_in_tiles_changes_no_code(monkeypatch, fmt, branches):
    target = next(iter(generator_in(fmt).blocks[0].up)).input_format(Pairing(branches, 0.2))
    x = torch.randn(7 * branches, 64)
    whole = ops.quantize(x, target)
    monkeypatch.setattr(torch_ops, "CPU_TILE", 130)
    assert torch.equal(ops.quantize(x, target).values(), whole.values())


@pytest.mark.parametrize("kind", ["guided", "control", "three"])
@pytest.mark.parametrize("fmt", FORMATS)
def test_guidance_amplifies_paired_rounding_less(fmt, kind):
    generator, branches = generator_in(fmt), request(kind)
    exact = guided(velocities(generator, branches, A16))
    paired, apart = (distance(guided(velocities(generator, own)), exact) for own in (branches, separate(branches)))
    assert 0 < paired < 0.7 * apart


@pytest.mark.parametrize("kind", ["guided", "control", "three"])
@pytest.mark.parametrize(
    ("others", "pinned", "lora"),
    [
        ({}, (), None),
        ({}, (), adapter()),
        ({}, ("layers.0.up", "layers.0.out", "layers.1.down", "layers.1.qkv"), None),
        ({"k": Format.DENSE, "gate": Format.DENSE}, (), adapter()),
    ],
    ids=["plain", "adapter", "pinned", "mixed"],
)
def test_without_rounding_pairing_changes_nothing(monkeypatch, kind, others, pinned, lora):
    generator, branches = generator_in(Format.FP8, **others), request(kind)
    expected = velocities(generator, branches, A16, lora=lora)
    monkeypatch.setattr(torch_ops, "to_e4m3", lambda x, scale: x / scale)
    for module in (ops, torch_ops):
        monkeypatch.setattr(module, "decode_fp8", lambda codes, scale, dtype: codes.float() * scale)
    assert distance(velocities(generator, branches, Precision(True, frozenset(pinned)), 10, lora), expected) < 1e-5


def test_linears_of_a_group_in_different_formats_are_each_paired():
    generator, branches = generator_in(Format.FP8, k=Format.INT8, gate=Format.NVFP4), request()
    exact = guided(velocities(generator, branches, A16))
    paired, apart = (distance(guided(velocities(generator, own)), exact) for own in (branches, separate(branches)))
    assert paired < 0.7 * apart


def test_steps_that_round_nothing_ignore_pairing():
    generator, branches = generator_in(Format.FP8), request("three")
    assert torch.equal(velocities(generator, branches, A16), velocities(generator, separate(branches), A16))


@pytest.mark.parametrize("rows", [1, 7, 64, 2**14])
def test_a_request_depends_neither_on_its_company_nor_on_chunks(rows):
    generator = generator_in(Format.INT8)  # Its sums are exact in any order.
    kinds = ["guided", "guided", "unguided", "unguided", "three", "control"]
    requests = [request(kind, seed) for seed, kind in enumerate(kinds)]
    requests.append(separate(request()))
    alone = torch.cat([velocities(generator, branches) for branches in requests])
    together = velocities(generator, [branch for branches in requests for branch in branches], rows=rows)
    assert distance(together, alone) < 1e-3 < distance(velocities(generator, separate(requests[0])), alone[:2])


@pytest.mark.parametrize("fmt", FORMATS)
def test_equal_branches_stay_equal_and_finite(fmt):
    first, _ = request()
    prompted, again = velocities(generator_in(fmt), [replace(first, feedback=0), replace(first, paired=True)])
    assert torch.equal(prompted, again) and prompted.isfinite().all()


def test_compiled_blocks_pair_as_plain_ones_do(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # It rewrites in-place steps.
    plain, branches = generator_in(Format.FP8), request()
    compiled = CompiledGenerator(CONFIG, plain.heads, plain.blocks, resident=list)
    assert distance(velocities(compiled, branches), velocities(plain, branches)) < 1e-3


def test_guidance_scales_share_their_compiled_code():
    torch._dynamo.reset()
    graphs, x = [], torch.randn(6, 64)
    quantize = torch.compile(torch_ops.quantize, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for scale in (2, 3, 4, 5):
        target = torch_ops.InputFormat(Format.INT8, None, Pairing(2, Guidance(1, scale).feedback))
        assert torch.equal(quantize(x, target).codes, torch_ops.quantize(x, target).codes)
    assert len(graphs) <= 2


def test_a_pass_takes_gradients_after_one_in_inference_mode():
    generator = generator_in(Format.DENSE)
    video = Stream("vision", torch.randn(1, 4, 5, 2, 6), 24.0, clean=(0, 3))
    branch = replace(request("unguided")[0], streams=[video], timestep=123.5)
    with torch.inference_mode():
        generator([branch], PassPlan(A16))
    weight = generator.heads.requires_grad_().proj_out.weight
    generator.heads.velocity(video, generator.heads.embed(video, generator.heads.embed_time(123.5))).sum().backward()
    assert weight.grad.any()


@given(
    st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=4), st.integers(1, 9), st.data()
)
def test_every_chunk_holds_whole_tokens_of_one_request(groups, chunk_rows, data):
    packing = Packing.of(groups, chunk_rows)
    tokens = [100 * group + torch.arange(-count, 0) for group, counts in enumerate(groups) for count in counts]
    packed = packing.pack(tokens)
    assert all(torch.equal(packing.read(packed, index), own) for index, own in enumerate(tokens))
    cut = packing.token_start(data.draw(st.integers(0, len(packed))))
    seen = []
    for held in (range(cut), range(cut, len(packed))):
        for rows, (branches, _) in replace(packing, held=held).chunks:
            chunk = packed[held.start :][rows].view(-1, branches)
            assert chunk.numel() <= max(chunk_rows, branches)
            assert (chunk == chunk[:, :1]).all()
            assert all((packed == token).sum() == branches for token in chunk[:, 0])
            seen.append(chunk.flatten())
    assert torch.equal(torch.cat(seen), packed)
