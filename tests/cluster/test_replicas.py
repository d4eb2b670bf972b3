"""The router and the trainer's calls, over replicas in this process. Weights travel over real gloo."""

import threading
import weakref
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from engine_rig import eventually
from helpers import SMALL, edit_tensors
from safetensors.torch import load_file

from cosmos3 import Cosmos3Engine, Cosmos3Replicas, GenerationError, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cluster.launch import Hosting
from cosmos3.cluster.replica import Replica
from cosmos3.cluster.router import Router
from cosmos3.engine.interface import Overloaded
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.pipelines import loop
from cosmos3.runtime.placement import Placement

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LINEAR = "layers.0.mlp_moe_gen.down_proj"
TOKENS = list(range(5, 45))


@pytest.fixture
def start(checkpoints, monkeypatch):
    monkeypatch.setattr("cosmos3.cluster.router.POLL_SECONDS", 0.02)  # Closing waits for one poll.
    started = []

    def replicas(path=None, count=2, seed=0, max_queue=64):
        checkpoint, placement = open_checkpoint(locate(path or checkpoints() / "fp8")), Placement.choose("cpu")
        loader = Loader(checkpoint, placement, False, Capacity(max_queue, cache_tokens=1024))
        router = Router([Replica(loader, index, seed) for index in range(count)], loader)
        started.append(Cosmos3Replicas(router, loader))
        started[-1].init_weight_update_communicator()
        return started[-1]

    yield replicas
    for each in started:
        each.teardown()


@pytest.fixture(scope="module")
def dense(checkpoints):
    return load_file(checkpoints() / "dense" / WEIGHTS)


@pytest.fixture
def gate(monkeypatch):
    """Denoising stops at its next step while `gate.open` is clear, and sets `gate.reached`."""
    step = loop.step

    def gated(*args):
        gated.reached.set()
        assert gated.open.wait(120)
        step(*args)

    gated.open, gated.reached = threading.Event(), threading.Event()
    monkeypatch.setattr(loop, "step", gated)
    yield gated
    gated.open.set()


def clip(engine, **fields):
    return engine.generate("a cat", **{"seed": 0, "output": "latents"} | SMALL | fields)


def latents(engine):
    return clip(engine).result()[0].content


def text(engine):
    [completion] = engine.chat("a cat " * 12, max_tokens=4, temperature=0, logprobs=0).result()
    return [(token.id, token.logprob) for token in completion.tokens]


def on_each(replicas, **fields):
    replicas.pause_generation()
    futures = [clip(replicas, **fields) for _ in range(replicas.dp_size())]
    replicas.resume_generation()
    return [future.result()[0] for future in futures]


def scramble(tensors):
    for name, tensor in tensors.items():
        if tensor.ndim and tensor.numel() > 1:
            tensors[name] = tensor.view(torch.uint8).roll(4, -1).view(tensor.dtype)
        elif name.endswith((".weight_scale", ".weight_scale_2")):
            tensors[name] = tensor * 1.5


@pytest.mark.parametrize("variant", ["dense", "fp8", "nvfp4-mixed"])
def test_an_update_gives_the_checkpoint_that_was_quantized_from_it(start, checkpoints, editable, dense, variant):
    edit_tensors(path := editable(variant), scramble)
    with Cosmos3Engine.from_pretrained(checkpoints() / variant, enable_safety_checker=False) as fresh:
        expected, words = latents(fresh), text(fresh)
    replicas = start(path, count=1)
    assert not np.array_equal(latents(replicas), expected) and text(replicas) != words
    replicas.update_named_weights(dense)
    assert text(replicas) == words  # The same prompt was cached under the old weights.
    assert np.array_equal(latents(replicas), expected)
    for blocks in replicas.engine.members[0].replica._engine.model.blocks.values():
        blocks.keep(0)
    [media] = clip(replicas).result()
    assert np.array_equal(media.content, expected) and media.record["run"]["weight_version"] == 1


def test_a_bad_update_changes_nothing(start, dense):
    replicas, good = start(), {"proj_in.weight": torch.zeros_like(dense["proj_in.weight"])}
    before, weight = latents(replicas), dense[f"{LINEAR}.weight"]
    for bad, message in [
        ({"proj_ot.weight": weight}, "no 'proj_ot.weight'.*'proj_out.weight'"),
        ({f"{LINEAR}.weight_scale": torch.ones(())}, "no '.*weight_scale'"),
        ({f"{LINEAR}.weight": weight[1:]}, "must be"),
        ({f"{LINEAR}.weight": weight * float("nan")}, "not finite"),
        ({f"{LINEAR}.weight": weight.to(torch.float8_e4m3fn)}, "unquantized"),
        ({f"{LINEAR}.input_scale": torch.zeros(())}, "positive"),
    ]:
        with pytest.raises(InputError, match=message):
            replicas.update_named_weights(good | bad)
    with pytest.raises(InputError, match="twice"):
        replicas.update_named_weights([*good.items()] * 2)
    assert all(np.array_equal(media.content, before) for media in on_each(replicas))
    replicas.update_named_weights({f"{LINEAR}.input_scale": torch.tensor(1e-4)})  # The group still works.
    assert not np.array_equal(latents(replicas), before)


def test_an_update_that_one_replica_cannot_take_reaches_none(start, dense, monkeypatch):
    replicas = start()
    before, zeros = latents(replicas), {name: torch.zeros_like(x) for name, x in dense.items()}
    weights, last = replicas.engine.members[1].replica.weights, list(zeros)[-2]
    pack = weights.pack

    def failing(name, tensor):
        if name == last:
            raise MemoryError
        return pack(name, tensor)

    monkeypatch.setattr(weights, "pack", failing)
    with pytest.raises((GenerationError, MemoryError)):
        replicas.update_named_weights(zeros)
    with pytest.raises(GenerationError, match="init_weight_update_communicator"):
        replicas.update_named_weights(zeros)
    replicas.init_weight_update_communicator()
    replicas.update_named_weights({"proj_in.weight": dense["proj_in.weight"]})  # Nothing of the first rides along.
    assert all(np.array_equal(media.content, before) for media in on_each(replicas))


def test_no_request_sees_two_versions(start, dense, gate):
    replicas = start(count=1)
    gate.open.set()
    old = latents(replicas)
    gate.open.clear(), gate.reached.clear()
    running = clip(replicas)
    assert gate.reached.wait(120)
    change = {f"{LINEAR}.weight": -dense[f"{LINEAR}.weight"]}
    (updating := threading.Thread(target=replicas.update_named_weights, args=(change,))).start()
    eventually(lambda: replicas.engine._holds)
    arriving = clip(replicas)
    gate.open.set()
    updating.join()
    assert np.array_equal(running.result()[0].content, old)
    assert np.array_equal(arriving.result()[0].content, new := latents(replicas)) and not np.array_equal(new, old)


def test_sleep_frees_the_model_and_level_1_needs_no_files(start, editable):
    replicas = start(path := editable(), count=1)
    before, model = latents(replicas), weakref.ref(replicas.engine.members[0].replica._engine.model)
    replicas.sleep(1)
    assert model() is None
    with pytest.raises(GenerationError, match="wake_up"):
        clip(replicas)
    (path / WEIGHTS).unlink()
    replicas.wake_up()
    assert np.array_equal(latents(replicas), before)
    assert replicas.stats()["requests_finished_total"] == 2


def test_after_level_2_every_weight_must_come_again(start, dense):
    replicas = start(count=1)
    before = latents(replicas)
    replicas.update_named_weights(dense)
    assert replicas.stats()["weights_held_bytes"] > 0
    replicas.sleep(2)
    assert replicas.stats()["weights_held_bytes"] == 0
    replicas.wake_up()
    first, *rest = dense.items()
    for part in (rest, [first]):
        with pytest.raises(GenerationError, match="update_named_weights"):
            clip(replicas)
        replicas.update_named_weights(part)
    assert np.array_equal(latents(replicas), before)
    with pytest.raises(InputError, match="level is 3"):
        replicas.sleep(3)


def test_paused_requests_wait_but_can_end(start):
    replicas = start(count=1, max_queue=4)
    replicas.pause_generation()
    kept, cancelled, wrong = clip(replicas), clip(replicas), replicas.sample([10**6])
    with pytest.raises(GenerationError, match="timed out"):
        clip(replicas, timeout=0.01).result()
    last = clip(replicas)
    with pytest.raises(Overloaded):
        clip(replicas)
    cancelled.cancel(), last.cancel()
    eventually(lambda: replicas.stats()["requests_cancelled_total"] == 2)
    assert (replicas.stats()["requests_waiting"], replicas.stats()["steps_total"]) == (2, 0)
    replicas.resume_generation()
    assert kept.result() and isinstance(wrong.exception(), InputError)
    replicas.pause_generation()
    left = clip(replicas)
    replicas.teardown()
    assert "cancelled" in str(left.exception())


def test_load_comes_first_and_then_the_prefix(start, gate):
    replicas = start()

    def cached():
        return replicas.sample(TOKENS, max_tokens=1).result()[0].cached_tokens

    assert [cached() for _ in range(3)] == [0, 32, 32]  # Taking turns would give a second miss.
    replicas.reset_prefix_cache()
    assert [cached(), cached()] == [0, 32]
    busy = [clip(replicas, n=2), clip(replicas), clip(replicas)]  # All have one prompt.
    gate.open.set()
    first, second, third = (future.result()[0].record["run"]["replica"] for future in busy)
    assert first != second == third


def test_replicas_draw_their_own_seeds_from_one(start):
    def drawn(replicas):
        samples = [replicas.sample([5, 6], max_tokens=8).result()[0] for _ in range(2)]
        return [[token.id for token in sample.tokens] for sample in samples]

    first, second = drawn(start(seed=7))
    assert first != second and drawn(start(seed=7)) == [first, second]


def test_samples_and_openai_calls_agree(start):
    replicas = start(count=1)
    samples = replicas.sample(TOKENS, n=3, seed=1, max_tokens=5).result()
    reply = replicas.completion({"prompt": TOKENS, "n": 3, "seed": 1, "max_tokens": 5, "logprobs": 0}).result()
    assert len({sample.text for sample in samples}) == 3
    for sample, choice in zip(samples, reply["choices"], strict=True):
        assert choice["logprobs"]["token_logprobs"] == pytest.approx([t.logprob for t in sample.tokens], abs=1e-4)
    reply = replicas.chat_completion({"messages": [{"role": "user", "content": "hi"}], "seed": 1, "max_tokens": 5})
    assert (
        reply.result()["choices"][0]["message"]["content"] == replicas.chat("hi", seed=1, max_tokens=5).result()[0].text
    )
    with pytest.raises(InputError, match="temperatur"):
        replicas.completion({"prompt": "hi", "temperatur": 1}).result()
    with pytest.raises(InputError, match="token_ids"):
        replicas.sample("hi")


def test_requests_fail_when_the_last_replica_is_gone(start, gate):
    replicas = start()
    futures = [clip(replicas), clip(replicas)]
    for member in replicas.engine.members:
        replicas.engine.retire(member, "The test says so.")
    wait(futures, 120)
    gate.open.set()
    for member in replicas.engine.members:
        member.replica.close()
    assert all("Every replica has stopped" in str(future.exception(0)) for future in futures)
    with pytest.raises(GenerationError, match="stopped"):
        replicas.wake_up()


@pytest.mark.parametrize(
    "given", [{"replicas": 0}, {"replicas": True}, {"num_gpus": 2}, {"num_cpus": 1.5}, {"placement_timeout": 0}]
)
def test_bad_hosting_names_the_field(given):
    with pytest.raises(InputError, match=f"^{next(iter(given))} is"):
        Hosting(**{"replicas": 1} | given)
