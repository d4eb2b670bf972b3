"""Where each process goes: a bundle of a placement group."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InBundle

from cosmos3.errors import GenerationError, InputError


@dataclass(frozen=True)
class Needs:
    """Those of one process."""

    cpus: float
    gpus: float

    @property
    def bundle(self) -> dict[str, float]:
        return {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}

    def __str__(self) -> str:
        return _describe(self.bundle)


@contextmanager
def reserve(count: int, needs: Needs, shared: PlacementGroup | None, timeout: float) -> Iterator[list[InBundle]]:
    """`count` bundles in order of node and GPU, so that neighbouring ranks are close. `shared` stays its owner's."""
    group = shared or ray.util.placement_group([needs.bundle] * count, "PACK")
    try:
        fitting = [
            index
            for index, bundle in enumerate(group.bundle_specs)
            if all(bundle.get(name, 0) >= amount for name, amount in needs.bundle.items())
        ]
        if len(fitting) < count:
            raise InputError(
                f"placement_group has {len(fitting)} bundle(s) with {needs}, but the replicas need {count}. "
                "Add bundles, or ask for fewer replicas."
            )
        try:
            if not group.wait(timeout):
                raise TimeoutError
            bundles = [InBundle(group, index) for index in _in_order(group, fitting, timeout)[:count]]
            if shared is not None:  # Its bundles may be full of the trainer's actors.
                _gpus_in(bundles, needs, timeout)
        except TimeoutError:
            raise _not_placed(count, needs, timeout) from None
        yield bundles
    finally:
        if shared is None:
            ray.util.remove_placement_group(group)


def _not_placed(count: int, needs: Needs, timeout: float) -> GenerationError:
    free = {name: ray.available_resources().get(name, 0) for name in needs.bundle}
    return GenerationError(
        f"Ray found no place for {count} process(es) with {needs} each in {timeout:g} s; it has {_describe(free)} "
        "unreserved. Add nodes, free what other actors hold, or ask for fewer replicas."
    )


def _in_order(group: PlacementGroup, indexes: list[int], timeout: float) -> list[int]:
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    with_gpu = [index for index in indexes if group.bundle_specs[index].get("GPU")]
    found = _gpus_in([InBundle(group, index) for index in with_gpu], Needs(0, 0.001), timeout)
    gpus = {index: str(ids[0]).zfill(4) for index, ids in zip(with_gpu, found, strict=True)}  # 9 precedes 10.
    return sorted(indexes, key=lambda index: (nodes[index], gpus.get(index, "")))


def _gpus_in(bundles: list[InBundle], needs: Needs, timeout: float) -> list[list[int] | list[str]]:
    """Ray tells only a task that runs in a bundle which GPU it has."""
    ask: Any = ray.remote(num_cpus=needs.cpus, num_gpus=needs.gpus)(lambda: ray.get_gpu_ids())
    answers = [ask.options(scheduling_strategy=bundle).remote() for bundle in bundles]
    try:
        return ray.get(answers, timeout=timeout)
    finally:
        for answer in answers:
            ray.cancel(answer)


def _describe(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
