"""Where each process goes: a bundle of a placement group."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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
        if not group.wait(timeout):
            raise not_placed(count, needs, timeout)
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        try:
            gpus = _first_gpus(group, fitting, timeout)
        except ray.exceptions.GetTimeoutError:
            raise not_placed(count, needs, timeout) from None
        yield [InBundle(group, index) for index in sorted(fitting, key=lambda i: (nodes[i], gpus.get(i, "")))[:count]]
    finally:
        if shared is None:
            ray.util.remove_placement_group(group)


def not_placed(count: int, needs: Needs, timeout: float) -> GenerationError:
    free = {name: ray.available_resources().get(name, 0) for name in needs.bundle}
    return GenerationError(
        f"Ray found no place for {count} process(es) with {needs} each in {timeout:g} s; it has {_describe(free)} "
        "unreserved. Add nodes, free what other actors hold, or ask for fewer replicas."
    )


def _first_gpus(group: PlacementGroup, indexes: list[int], timeout: float) -> dict[int, str]:
    """Ray tells only a task that runs in a bundle which GPU it has."""
    ask = ray.remote(num_cpus=0, num_gpus=0.001)(lambda: str(ray.get_gpu_ids()[0]).zfill(4))  # So that 9 precedes 10.
    indexes = [index for index in indexes if group.bundle_specs[index].get("GPU")]
    answers = [ask.options(scheduling_strategy=InBundle(group, index)).remote() for index in indexes]
    return dict(zip(indexes, ray.get(answers, timeout=timeout), strict=True))


def _describe(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
