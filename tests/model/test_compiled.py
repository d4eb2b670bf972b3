import functools

import oracle
import torch
from helpers import ALL_A16, SMALL

from cosmos3 import Cosmos3Pipeline


def test_one_graph_per_half_and_precision_whatever_the_block_step_or_size(checkpoints, load, monkeypatch):
    graphs = []

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=count))
    path = checkpoints("b") / "fp8"
    pipe = Cosmos3Pipeline.from_pretrained(path, compile=True, enable_safety_checker=False)
    assert pipe("a cube", **SMALL).precision_trace[2:6] == ["W8A16", "W8A8", "W8A8", "W8A16"]
    assert len(graphs) == 4
    call = oracle.CASES["t2v"] | {"additional_config": ALL_A16}
    assert oracle.relative_l2(oracle.generate(pipe, **call).latents, oracle.generate(load(path), **call).latents) < 1e-5
    assert len(graphs) == 4
