"""What a trainer does to replicas, beyond asking them for samples."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cosmos3.api.call import SOURCE
from cosmos3.api.engine import Cosmos3Engine
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.cluster.channel import Channel, Header, Rendezvous
from cosmos3.cluster.replica import Lost
from cosmos3.cluster.router import Router
from cosmos3.cluster.routing import Member
from cosmos3.engine.interface import Completion, TextJob
from cosmos3.errors import GenerationError, InputError
from cosmos3.parallel.layout import Layout
from cosmos3.request.sampling import parse_sampling
from cosmos3.runtime.update import INPUT_SCALE


class TrainedEngine(Cosmos3Engine):
    """Calls that steer the replicas block, and take turns. Each lets running requests finish first."""

    def __init__(self, router: Router, checkpoint: Checkpoint, layout: Layout, host: str) -> None:
        """`host` is this machine's address, as the replicas reach it."""
        super().__init__(router, checkpoint)
        self._router, self._layout, self._host = router, layout, host
        self._channel: Channel | None = None
        self._receivers: list[Member] = []
        self._is_paused, self._turn = False, threading.Lock()

    def tp_size(self) -> int:
        return self._layout.tensor

    def pp_size(self) -> int:
        return self._layout.pipeline

    def dp_size(self) -> int:
        """The replicas that are alive."""
        return len(self._router.alive)

    def sample(
        self, token_ids: Sequence[int], n: int = 1, *, timeout: float | None = None, **sampling: Any
    ) -> Future[Sequence[Completion]]:
        """`n` continuations, which share the prompt's keys and values. Tokens have their log-probabilities."""
        if not isinstance(token_ids, list | tuple) or not all(type(token) is int for token in token_ids):
            raise InputError(f"{SOURCE}: token_ids is {token_ids!r:.80}. Give one prompt, as a list of ints.")
        job = TextJob(token_ids, parse_sampling({"logprobs": 0} | sampling, SOURCE), n, timeout=timeout)
        return self._client.start(job)

    def pause_generation(self) -> None:
        """New requests wait until `resume_generation`."""
        with self._turn:
            if not self._is_paused:
                self._router.hold()
                self._is_paused = True

    def resume_generation(self) -> None:
        with self._turn:
            if self._is_paused:
                self._router.release()
                self._is_paused = False

    def sleep(self, level: int = 1) -> None:
        """Free the devices. Level 1 keeps the weights in host memory; after level 2, all must be sent again."""
        if level not in (1, 2):
            raise InputError(f"level is {level!r}. Use 1 to keep the weights in host memory, or 2 to drop them.")
        with self._turn, self._quiet():
            self._on_all(lambda member: member.replica.sleep(level))

    def wake_up(self) -> None:
        with self._turn:
            self._on_all(lambda member: member.replica.wake_up())

    def reset_prefix_cache(self) -> None:
        with self._turn, self._quiet():
            self._on_all(lambda member: member.replica.reset_prefix_cache())

    def init_weight_update_communicator(self, timeout: float = 300) -> None:
        """Make a process group of this process and the replicas. A transfer fails after `timeout` seconds."""
        if not timeout > 0:
            raise InputError(f"timeout is {timeout}. Give a positive number of seconds.")
        with self._turn:
            self._on_all(lambda member: member.replica.stats())  # The group would wait for one that has just died.
            self._channel, members = None, self._router.alive
            meeting, store = Rendezvous.open(self._host, 1 + len(members), timeout)
            with self._beside(members, lambda member: member.replica.connect(meeting, 1 + members.index(member))):
                channel = Channel(meeting, 0, self._host, store)
            self._channel, self._receivers = channel, members

    def update_named_weights(self, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Replace these parameters on every replica, or else none on any. Names are the dense checkpoint's."""
        tensors = _checked(weights)
        header: Header = {name: (tuple(x.shape), _sent_as(name, x)) for name, x in tensors.items()}
        with self._turn:
            self._on_all(lambda member: member.replica.check(header))
            if (channel := self._channel) is None or self._receivers != self._router.alive:
                state = "no process group" if channel is None else "a process group with a dead replica"
                raise GenerationError(f"The weights have {state}. Call init_weight_update_communicator.")
            try:
                self._channel = None  # A transfer that is cut short leaves the group out of step.
                with self._beside(self._receivers, lambda member: member.replica.stage(header)):
                    channel.send_all(tensor.to(header[name][1]) for name, tensor in tensors.items())
                self._channel = channel
                with self._quiet():
                    self._on_all(self._commit)
            except BaseException:
                self._on_all(lambda member: member.replica.discard())
                raise

    def teardown(self) -> None:
        """The same as `close`."""
        self.close()

    def close(self) -> None:
        self._channel = None
        super().close()

    def _commit(self, member: Member) -> None:
        try:
            member.replica.commit()
        except GenerationError as error:  # The others have the new weights, so this one must serve no more.
            self._router.retire(member, error)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        with self._router.quiet():
            yield
            self._router.forget_prefixes()

    def _on_all(self, act: Callable[[Member], object]) -> None:
        """A replica that has died is passed over, unless it was the last."""

        def unless_lost(member: Member) -> None:
            try:
                act(member)
            except Lost as error:
                self._router.retire(member, error)

        with self._beside(self._router.alive, unless_lost):
            pass
        self._router.require_running()

    @contextmanager
    def _beside(self, members: Sequence[Member], act: Callable[[Member], object]) -> Iterator[None]:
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
