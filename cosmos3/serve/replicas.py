"""The Python entry point to replicas. It lies in this layer, as its OpenAI calls are the server's own functions."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

import torch

from cosmos3.api.loader import Loader
from cosmos3.cluster.launch import Hosting, launch
from cosmos3.cluster.session import this_host
from cosmos3.cluster.trainer import TrainedEngine
from cosmos3.engine.local import Capacity
from cosmos3.runtime.placement import Placement


class Cosmos3Replicas(TrainedEngine):
    """Several engines on Ray behind the calls of one, and the calls that a trainer needs. See docs/cluster.md."""

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        max_memory: str | int | None = None,
        enable_safety_checker: bool | None = None,
        max_queue: int = Capacity.max_queue,
        cache_tokens: int | None = None,
        replicas: int = 1,
        parallel: str | Mapping[str, int] | None = None,
        seed: int | None = None,
        ray_address: str | None = None,
        placement_group: Any = None,
        num_gpus: float | None = None,
        num_cpus: float | None = None,
        placement_timeout: float = Hosting.placement_timeout,
    ) -> Self:
        hosting = Hosting(replicas, ray_address, placement_group, num_gpus, num_cpus, placement_timeout)
        placement = Placement.choose(device, dtype, max_memory, parallel=parallel)
        capacity = Capacity(max_queue=max_queue, cache_tokens=cache_tokens)
        loader = Loader.open(path_or_hub_name, revision, placement, enable_safety_checker, capacity)
        return cls(launch(loader, hosting, seed), loader.checkpoint, placement.layout, this_host())

    def chat_completion(self, body: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """The request and the reply of `POST /v1/chat/completions`."""
        return self._openai(body, is_chat=True)

    def completion(self, body: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """The request and the reply of `POST /v1/completions`."""
        return self._openai(body, is_chat=False)

    def _openai(self, body: Mapping[str, Any], is_chat: bool) -> Future[dict[str, Any]]:
        from cosmos3.serve.futures import submit  # It needs the extra, and importing this class must not.

        self._router.require_running()
        return submit(self._client, self._checkpoint, body, is_chat)
