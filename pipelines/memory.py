"""Each run gets the fastest arrangement that fits the device, or `max_memory`. A dry run shows it and its `peak_bytes`.

As a GPU's memory shrinks, the plan gives way in this order:

1. The reasoner, the half of the model that reads the prompt, leaves once it has read it.
2. Blocks of the generator, the half that denoises, leave while the VAE decodes the frames.
3. Fewer tokens go through the linear layers at once.
4. The generator's blocks stream from the host, each loaded while the one before it runs.
5. The VAE decodes in blended tiles. This visibly changes the pixels, so it warns.
6. The guidance branches run one after the other, without paired rounding. This changes native steps, and the record
   says so. With `guidance_rounding=paired`, the request is refused instead.

What still cannot fit is refused before weights load. `max_memory` sizes the plan, and does not cap the process. The
plan does not count adapters, the guardrail's models, or the frames that a Python call returns.

Blocks are copied through pinned memory, and torch's cache is emptied whenever they come or go. Both are checked only on
a simulated GPU.
"""

from dataclasses import replace
from itertools import accumulate

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.footprint import Footprint, estimated_tokens
from cosmos3.pipelines.precision import has_native_steps
from cosmos3.request.schema import Request
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import MemoryPlan

# Rows that go through the linears at once, fastest first. More than the first gains nothing.
CHUNK_ROWS = {"cpu": (4096, 1024, 256), "cuda": (16384, 4096, 1024)}
TILES = (None, 32, 24, 16, 12, 8)  # The side of a VAE tile, in latents.
HEADROOM = {"cpu": 0.9, "cuda": 0.95}  # The share of the budget that is planned; allocators waste the rest.
SMALL_REASONER = 2**28  # On a CPU a larger one always leaves: it comes back from the page cache at no cost.


def plan_memory(checkpoint: Checkpoint, placement: Placement, request: Request) -> MemoryPlan:
    """This also settles `guidance_rounding`: paired branches need the memory of one pass over them all."""
    checkpoint.check_layout(placement.layout)
    AttentionSchedule.planned(checkpoint, placement, request)  # Every entry point comes here before weights load.
    if request.guidance_rounding != "separate" and request.policy is not None and request.num_branches > 1:
        try:
            return _fit_paired(checkpoint, placement, request)
        except InputError as error:
            if request.guidance_rounding == "paired":
                raise InputError(f"{error} With guidance_rounding 'auto' it may run.") from None
    return _fit(checkpoint, placement, request, is_paired=False)


def _fit_paired(checkpoint: Checkpoint, placement: Placement, request: Request) -> MemoryPlan:
    if placement.layout.guidance > 1:
        problem = "the guidance split puts each branch on its own device"
        raise InputError(f"{request.name}: guidance_rounding is 'paired', but {problem}. Split by sequence or tensor.")
    plan = _fit(checkpoint, placement, request, has_native_steps(request, checkpoint, placement.hardware))
    return replace(plan, pairs_branches=True)


def _fit(checkpoint: Checkpoint, placement: Placement, request: Request, is_paired: bool) -> MemoryPlan:
    """Concessions come in order of cost: the reasoner leaves, blocks stream, chunks shrink, and last, tiles."""
    text = max(map(len, request.prompts)) + len(request.negative_prompt) * (request.guidance_scale != 1)
    need = Footprint(checkpoint, placement, request, estimated_tokens(text), is_paired)
    budget, kind = placement.budget(), placement.device.type
    room = float("inf") if budget is None else budget * HEADROOM[kind] - need.always
    reasoner = sum(need.blocks("reasoner"))
    resident = [0, *accumulate(need.blocks("generator"))]
    count = len(resident) - 1
    chunk_sizes = CHUNK_ROWS[kind]

    busiest = max(need.encoding(), need.reading(), need.denoising(chunk_sizes[0]), need.decoding(None))
    total = reasoner + resident[-1] + busiest
    if total <= room and (kind == "cuda" or reasoner <= SMALL_REASONER):
        return MemoryPlan(need.always + total, True, count, count, count, chunk_sizes[0], None)

    def fits(rows: int, weights: int) -> bool:
        return need.denoising(rows) + weights <= room

    streaming = need.streaming("generator")
    # On a GPU, smaller chunks cost less than streaming does; on a CPU it is the other way round.
    choices = [(rows, streaming) for rows in chunk_sizes]
    if kind == "cuda":
        choices = [(rows, resident[-1]) for rows in chunk_sizes[:2]] + choices[1:]
    rows = next((rows for rows, weights in choices if fits(rows, weights)), chunk_sizes[-1])
    tiles = TILES[:1] if need.history else TILES  # A decoder that goes on from its history takes whole frames.
    tile = next((tile for tile in tiles if need.decoding(tile) <= room), min(tiles, key=need.decoding))
    stages = (
        max(need.encoding(), need.reading() + need.streaming("reasoner")),
        need.denoising(rows) + (0 if fits(rows, resident[-1]) else streaming),
        need.decoding(tile),
    )
    if need.history:  # The stages take turns, and a block that left would take its CUDA graphs with it.
        must_stream = max(stages) + resident[-1] > room
        most = max(*stages, need.denoising(rows) + must_stream * streaming)
        stages = most, most, most
    if max(stages) > room:
        assert budget is not None
        least = (need.always + max(stages)) / HEADROOM[kind]
        raise InputError(
            f"{request.name}: {request.width}x{request.height} with {request.num_frames} frames does not fit the "
            f"{budget / 1e9:.1f} GB that {placement.hardware} may use. It would fit max_memory "
            f"{least / 1e9 + 0.05:.1f}GB; or make it smaller or shorter."
        )
    preparing, denoising, decoding = (
        max(n for n, size in enumerate(resident) if used + size <= room) for used in stages
    )
    preparing, decoding = min(preparing, denoising), min(decoding, denoising)
    if kind == "cpu":  # A block comes back from the page cache at no cost, so reading the prompt need not be the peak.
        limit = max(stages[1] + resident[denoising], stages[0])
        preparing = max(n for n in range(preparing + 1) if stages[0] + resident[n] <= limit)
    peak = max(used + resident[kept] for used, kept in zip(stages, (preparing, denoising, decoding), strict=True))
    return MemoryPlan(need.always + peak, False, preparing, denoising, decoding, rows, tile)
