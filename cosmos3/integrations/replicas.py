"""Several engines on Ray behind the calls of one, and what a trainer does to them."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cosmos3.api.call import SOURCE
from cosmos3.api.engine import Cosmos3Engine
from cosmos3.cluster.launch import Hosting, launch
from cosmos3.cluster.replica import Lost, Rendezvous, TensorSpecs, WeightChannel
from cosmos3.cluster.router import Member, Router
from cosmos3.engine.interface import Engine, JobFuture
from cosmos3.engine.loader import Loader
from cosmos3.errors import GenerationError, InputError
from cosmos3.request.sources import ConfigSource
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.update import INPUT_SCALE


class Cosmos3Replicas(Cosmos3Engine):
    """Several engines on Ray, with the calls of `Cosmos3Engine` and those that a trainer needs.

    `from_pretrained` also takes [the arguments that place replicas](gpus.md#replicas), and a `seed`, from which each
    replica derives the seeds of requests that give none. The calls that steer the replicas block, take turns, and let
    running requests finish first. `teardown()`, like `close()`, cancels all requests and ends the replicas. This has
    not run on a GPU or across nodes.
    """

    engine: Router

    def __init__(self, engine: Router, loader: Loader, defaults: ConfigSource | None = None) -> None:
        super().__init__(engine, loader, defaults)
        self._layout = loader.placement.layout
        self._channel: WeightChannel | None = None
        self._receivers: list[Member] = []
        self._turn = threading.Lock()

    def tp_size(self) -> int:
        """The size of each replica's `tensor` split."""
        return self._layout.tensor

    def pp_size(self) -> int:
        """The size of each replica's `pipeline` split."""
        return self._layout.pipeline

    def dp_size(self) -> int:
        """How many replicas are alive."""
        return len(self.engine.alive)

    def sample(
        self, token_ids: Sequence[int], n: int = 1, *, timeout: float | None = None, **sampling: Any
    ) -> JobFuture:
        """Return a future of `n` completions of one prompt. Each has `tokens`, with their `id` and `logprob`."""
        if not isinstance(token_ids, list | tuple) or not all(type(token) is int for token in token_ids):
            raise InputError(f"{SOURCE}: token_ids is {token_ids!r:.80}. Give one prompt, as a list of ints.")
        return self._write(token_ids, {"logprobs": 0} | sampling, n, timeout)

    def chat_completion(self, body: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """Take a body of `POST /v1/chat/completions`, without `stream`, and return a future of its reply."""
        return self._openai(body, is_chat=True)

    def completion(self, body: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """Take a body of `POST /v1/completions`, without `stream`, and return a future of its reply."""
        return self._openai(body, is_chat=False)

    def pause_generation(self) -> None:
        """Let running requests finish, and make new ones wait until `resume_generation`."""
        with self._turn:
            self.engine.hold("paused")

    def resume_generation(self) -> None:
        """Start the requests that have waited since `pause_generation`."""
        with self._turn:
            self.engine.release("paused")

    def sleep(self, level: int = 1) -> None:
        """Free the devices. Until `wake_up`, a request is an error.

        Level 1 keeps the weights in host memory. Level 2 drops them, so every parameter must then be sent again, frozen
        ones included.
        """
        if level not in (1, 2):
            raise InputError(f"level is {level!r}. Use 1 to keep the weights in host memory, or 2 to drop them.")
        with self._turn, self.engine.quiet():
            self._on_all(lambda member: member.replica.sleep(level))

    def wake_up(self) -> None:
        """Take requests again after `sleep`."""
        with self._turn:
            self._on_all(lambda member: member.replica.wake_up())

    def reset_prefix_cache(self) -> None:
        """Forget all cached prompts."""
        with self._turn, self.engine.quiet():
            self._on_all(lambda member: member.replica.reset_prefix_cache())

    def init_weight_update_communicator(self, timeout: float = 300) -> None:
        """Join this process and the replicas in a gloo group, which is apart from torch's default one.

        A transfer fails after `timeout` seconds. Call this again if a transfer fails or a replica dies.
        """
        if not timeout > 0:
            raise InputError(f"timeout is {timeout}. Give a positive number of seconds.")
        with self._turn:
            self._on_all(lambda member: member.replica.stats())  # The group would wait for one that has just died.
            self._channel = None
            members = self.engine.alive
            meeting, store = Rendezvous.open(self.engine.host, 1 + len(members), timeout)
            with _beside(members, lambda member: member.replica.connect(meeting, 1 + members.index(member))):
                channel = WeightChannel(meeting, 0, self.engine.host, store)
            self._channel, self._receivers = channel, members

    def update_named_weights(self, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Replace some or all parameters, on every replica or on none. It clears the prompt cache.

        Give a mapping or pairs, with the names and shapes of diffusers' `state_dict()` for the dense transformer, and
        gather sharded tensors first. They travel in bfloat16, unless they are float16. Each replica quantizes them into
        its checkpoint's formats. Input scales stay, unless you send `<linear>.input_scale` as a scalar. To send one
        version in several calls, pause or sleep around them.

        Each rank needs host memory for the old and the new weights at once. The files never change, so run records no
        longer reproduce from the checkpoint. They count the updates in `run.weight_version`.
        """
        tensors = _checked(weights)
        specs: TensorSpecs = {name: (tuple(x.shape), _sent_as(name, x)) for name, x in tensors.items()}
        with self._turn:
            self._on_all(lambda member: member.replica.check(specs))
            channel = self._channel
            if channel is None or self._receivers != self.engine.alive:
                state = "no process group" if channel is None else "a process group with a dead replica"
                raise GenerationError(f"The weights have {state}. Call init_weight_update_communicator.")
            try:
                self._channel = None  # A transfer that is cut short leaves the group out of step.
                with _beside(self._receivers, lambda member: member.replica.stage(specs)), channel.closing_on_error():
                    for name, tensor in tensors.items():
                        channel.broadcast(tensor.to("cpu", specs[name][1]).contiguous())
                self._channel = channel
                with self.engine.quiet():
                    self._on_all(self._commit)
            except BaseException:
                self._on_all(lambda member: member.replica.discard())
                raise

    def close(self) -> None:
        self._channel = None
        super().close()

    teardown = close

    @classmethod
    def _host(cls, placement: Placement, seed: int | None = None, **hosting: Any) -> Callable[[Loader], Engine]:
        """A new replica would lack the weights that a trainer has sent, so none is replaced."""
        return functools.partial(launch, hosting=Hosting(**hosting, replaces_dead=False), seed=seed)

    def _openai(self, body: Mapping[str, Any], is_chat: bool) -> Future[dict[str, Any]]:
        from cosmos3.serve.text import answer  # It needs the extra `serve`.

        self.engine.require_running()
        return answer(self.engine, body, is_chat)

    def _commit(self, member: Member) -> None:
        try:
            member.replica.commit()
        except GenerationError as error:  # The others have the new weights, so this one must serve no more.
            self.engine.retire(member, error)

    def _on_all(self, act: Callable[[Member], object]) -> None:
        """A replica that has died is passed over, unless it was the last."""

        def unless_lost(member: Member) -> None:
            try:
                act(member)
            except Lost as error:
                self.engine.retire(member, error)

        with _beside(self.engine.alive, unless_lost):
            pass
        self.engine.require_running()


@contextmanager
def _beside(members: Sequence[Member], act: Callable[[Member], object]) -> Iterator[None]:
    """Act on all at once, while the block runs. All have finished when it is left, however that happens."""
    with ThreadPoolExecutor(len(members) or 1) as pool:
        outcomes = [pool.submit(act, member) for member in members]
        yield
    for outcome in outcomes:
        outcome.result()


def _sent_as(name: str, tensor: Tensor) -> torch.dtype:
    if name.endswith(INPUT_SCALE):
        return torch.float32
    return torch.float16 if tensor.dtype == torch.float16 else torch.bfloat16


def _checked(weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
        if name in tensors:
            raise InputError(f"weights: {name} is given twice. Keep one.")
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise InputError(f"weights: {name} must be a tensor of 16- or 32-bit floats. Send it unquantized.")
        if hasattr(tensor, "full_tensor"):
            raise InputError(f"weights: {name} is sharded. Gather it with full_tensor() on every trainer rank.")
        tensors[name] = tensor = tensor.detach()
        if not tensor.to(_sent_as(name, tensor)).isfinite().all():
            raise InputError(f"weights: {name} is not finite. Training has diverged; send an earlier state.")
        if name.endswith(INPUT_SCALE) and not (tensor > 0).all():
            raise InputError(f"weights: {name} must be positive. Calibrate again, or leave it out.")
    if not tensors:
        raise InputError("weights is empty. Give names and tensors, such as model.named_parameters().")
    return tensors
