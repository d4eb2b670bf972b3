"""How many bytes each part of a run takes, from the configs alone. benchmarks/memory.py checks these sums."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.model.block import Tower
from cosmos3.model.config import ModelConfig
from cosmos3.model.graphs import Buffers
from cosmos3.model.history import remembered_frames
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.parallel.layout import Layout, portions
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS
from cosmos3.request.schema import Request
from cosmos3.runtime import tiny_decoder
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import STREAMED_BLOCKS

# Beyond tensors. A CPU process: Python and its libraries. A GPU: the CUDA context and library workspaces.
OVERHEAD = {"cpu": 600 * 10**6, "cuda": 800 * 10**6}
SOUND_PARAMETERS = 500 * 10**6  # Of NVIDIA's sound tokenizer, which has a decoder width of 320.
SOLVER_COPIES = 12  # Of the latents: themselves, velocities, and the solver's history and temporaries.
ULYSSES_COPIES = 4  # Of a rank's queries, keys and values, exchanged and in use, if every head's keys are repeated.
# Of a VAE stage's widest frame, alive inside one residual block: for each frame of a chunk, and besides.
# A GPU's are fitted to traces, with a tenth to spare. A CPU's are measured, as its convolutions make copies too.
VAE_WORKING_COPIES = {"decoder": (5, 1), "encoder": (6, 1), "cpu": (7, 4)}
CHARACTERS_PER_TOKEN = 4


def estimated_tokens(characters: int) -> int:
    """Of a prompt in its template."""
    return characters // CHARACTERS_PER_TOKEN + 128


def block_bytes(config: ModelConfig, formats: Mapping[str, Format]) -> int:
    return _block_bytes(config, tuple(formats.items()))


@functools.lru_cache(64)  # Every request's plan asks for each block several times.
def _block_bytes(config: ModelConfig, formats: tuple[tuple[str, Format], ...]) -> int:
    shapes = (item for group in config.linear_shapes.values() for item in group.items())
    return sum(LINEARS[dict(formats)[name]].nbytes(*shape) for name, shape in shapes)


@dataclass(frozen=True)
class Footprint:
    checkpoint: Checkpoint
    placement: Placement
    request: Request
    prompt_tokens: int
    is_paired: bool = False  # All guidance branches go through one pass, however long they are.

    @property
    def on_cpu(self) -> bool:
        return self.placement.device.type == "cpu"

    @property
    def latent_grid(self) -> tuple[int, int, int]:
        height, width = (side // self.checkpoint.profile.pixels_per_latent for side in self.request.size)
        return (self.request.chunk_frames - 1) // FRAMES_PER_LATENT + 1, height, width

    @property
    def tokens(self) -> int:
        """Of one guidance branch."""
        config, request = self.checkpoint.model, self.request
        time, height, width = self.latent_grid
        vision = time * math.ceil(height / config.latent_patch_size) * math.ceil(width / config.latent_patch_size)
        sound = request.enable_sound * request.num_frames / request.fps * config.sound_latent_fps
        actions = request.chunk_action_rows + len(request.action_state or ())
        return vision * (1 + request.num_controls) + math.ceil(sound) + actions

    @property
    def frame_history(self) -> int:
        """The keys and values of one latent frame, with its actions or its control."""
        return self._token_history * self.tokens // self.latent_grid[0]

    @property
    def buffer_margins(self) -> int:
        """What the buffers of a history hold beside its frames: the prompt and the chunk."""
        return self._token_history * (self.prompt_tokens + self.tokens)

    @property
    def history_tokens(self) -> int:
        return remembered_frames(self.request) * self.frame_history // self._token_history

    @property
    def history(self) -> int:
        """All that a run holds between chunks, once its window is full."""
        frames = remembered_frames(self.request)
        return frames * self.frame_history + self.buffer_margins + self.decoder_history if frames else 0

    def added_history(self, chunks: int, with_decoder: bool) -> int:
        """What a rollout holds after these chunks, beyond the history that it continues."""
        frames = chunks * self.latent_grid[0] * self.frame_history
        return min(frames + with_decoder * self.decoder_history, self.history)

    @property
    def decoder_history(self) -> int:
        if self.request.tiny_decoder_path:
            return self._tiny_bytes(tiny_decoder.HISTORY_ELEMENTS)
        return self._vae_elements(True, *self.latent_grid[1:])[0] * self.placement.codec_dtype.itemsize

    @property
    def _token_history(self) -> int:
        config, size = self.checkpoint.model, self.placement.dtype.itemsize
        return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * size

    def blocks(self, tower: Tower) -> list[int]:
        """Those of one rank. Stages differ, so each block counts as the largest in its position."""
        whole = [block_bytes(self.checkpoint.model, formats) for formats in self.checkpoint.declared_formats[tower]]
        layout = self._layout(tower)
        stages = (whole[stage.start : stage.stop] for stage in portions(len(whole), layout.pipeline))
        return [max(position) // layout.tensor for position in zip_longest(*stages, fillvalue=0)]

    def streaming(self, tower: Tower) -> int:
        """A CPU maps one block at a time."""
        cuts = self._layout(tower).tensor
        if self.on_cpu:  # Parts are copies, made while the whole block is mapped.
            return max(self.blocks(tower)) * (1 if cuts == 1 else 3 + cuts)
        return max(self.blocks(tower)) * STREAMED_BLOCKS

    @functools.cached_property
    def always(self) -> int:
        """The process, the heads, the codecs, the prompts' keys and values, the latents, CUDA graphs and history."""
        config, size = self.checkpoint.model, self.placement.dtype.itemsize
        heads = 2 * config.patch_dim + 2 * (config.action_dim or 0) * config.num_embodiment_domains
        heads = config.hidden_size * (size * heads + 4 * config.hidden_size)
        # The VAE stays in 16 bits. On a CPU it is mapped from its file, so an unused encoder takes nothing.
        encoder = self._vae_parameters(False) if self.encoding() or not self.on_cpu else 0
        codecs = 2 * (encoder + self._vae_parameters(True))
        codecs += self.request.enable_sound * SOUND_PARAMETERS * self.placement.codec_dtype.itemsize
        codecs += bool(self.request.tiny_decoder_path) * tiny_decoder.PARAMETERS * self.placement.codec_dtype.itemsize
        finished = 2 * max(self.request.num_chunks - 1, 0) if self.on_cpu else 0  # On the host, and again when joined.
        latents = (SOLVER_COPIES + finished) * 4 * config.latent_channel * math.prod(self.latent_grid)
        prompts = self._token_history * self.prompt_tokens
        has_graphs = not (self.on_cpu or self.placement.compile or self.placement.layout.ranks > 1)
        graphs = has_graphs * Buffers.nbytes(config, size)  # An earlier, shorter request may have left them.
        return OVERHEAD[self.placement.device.type] + heads + codecs + prompts + latents + graphs + self.history

    def encoding(self) -> int:
        conditioned = self.request.hints or not self.request.mode.startswith("text")
        return self._vae_activations(False, *self.latent_grid[1:]) if conditioned else 0

    def reading(self) -> int:
        return self._tower_activations("reasoner", self.prompt_tokens, self.prompt_tokens)

    def denoising(self, chunk_rows: int) -> int:
        branches, layout = self.request.num_branches, self.placement.layout
        if not self.is_paired:
            branches = 1 if layout.pipeline > 1 else math.ceil(branches / layout.guidance)
            branches = max(min(branches, chunk_rows // self.tokens), 1)
        # One block's history is copied when its buffer grows, or if another fork has the buffer.
        gathered = self.history_tokens * self._token_history // self.checkpoint.model.num_hidden_layers
        return self._tower_activations("generator", branches * self.tokens, chunk_rows) + gathered

    def decoding(self, tile: int | None) -> int:
        _, height, width = self.latent_grid
        is_chained = self.request.num_chunks > 1 and not self.history_tokens  # Then the VAE decodes too.
        if self.request.tiny_decoder_path and not is_chained:
            return self._tiny_bytes(tiny_decoder.HISTORY_ELEMENTS + tiny_decoder.WORKING_ELEMENTS)
        if tile is None:
            return self._vae_activations(True, height, width)
        blended = 2 * 3 * self.request.chunk_frames * math.prod(self.request.size) if self.on_cpu else 0
        return blended + self._vae_activations(True, min(height, tile), min(width, tile))

    def _layout(self, tower: Tower) -> Layout:
        """Rank 0 holds the most: its part of the generator, and the whole reasoner."""
        return self.placement.layout if tower == "generator" else Layout()

    def _tower_activations(self, tower: Tower, tokens: int, chunk_rows: int) -> int:
        config, size = self.checkpoint.model, self.placement.dtype.itemsize
        formats = {fmt for block in self.checkpoint.declared_formats[tower] for fmt in block.values()}
        layout = self._layout(tower)
        qkv = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim // layout.tensor
        rows = math.ceil(tokens / layout.sequence)
        wide = config.intermediate_size // layout.tensor
        held = (tokens * 2 * config.hidden_size + rows * qkv) * size
        attending = rows * qkv * size * (1 if layout.sequence == 1 else ULYSSES_COPIES)
        native = tower == "generator" or (self.request.policy is not None and self.request.policy.reasoner == "native")
        quantizing = 4 * max(LINEARS[fmt].quantizing_copies for fmt in formats) if native else 0
        mlp = wide * max(4 * size, 3 * size + quantizing) + config.hidden_size * size
        decoded_weight = 0 if self.on_cpu or formats == {Format.DENSE} else config.hidden_size * wide
        return held + max(min(rows, chunk_rows) * mlp + decoded_weight * (size + 4), attending)

    def _tiny_bytes(self, elements_per_latent: int) -> int:
        return elements_per_latent * math.prod(self.latent_grid[1:]) * self.placement.codec_dtype.itemsize

    def _vae_widths(self, decoder: bool) -> list[int]:
        vae = self.checkpoint.vae
        if decoder:
            return [(vae.decoder_base_dim or vae.base_dim) * m for m in (vae.dim_mult[-1], *vae.dim_mult[::-1])]
        return [vae.base_dim * m for m in (1, *vae.dim_mult)]

    def _vae_parameters(self, decoder: bool) -> int:
        widths = self._vae_widths(decoder)
        convolutions = 2 * (self.checkpoint.vae.num_res_blocks + decoder)
        stages = sum(27 * (a * b + (convolutions - 1) * b * b) + 12 * b * b for a, b in pairwise(widths))
        return stages + 4 * 28 * max(widths) ** 2

    def _vae_activations(self, decoder: bool, height: int, width: int) -> int:
        return sum(self._vae_elements(decoder, height, width)) * self.placement.codec_dtype.itemsize

    def _vae_elements(self, decoder: bool, height: int, width: int) -> tuple[int, int]:
        """Two frames of history for each causal convolution, and the busiest stage's working set."""
        vae = self.checkpoint.vae
        stages = list(pairwise(self._vae_widths(decoder)))
        convolutions = 2 * (vae.num_res_blocks + decoder)
        moving = self.request.num_frames > 1 or self.history_tokens > 0
        doubles_time = (False, *vae.temperal_downsample[::-1])
        each, besides = VAE_WORKING_COPIES["cpu" if self.on_cpu else "decoder" if decoder else "encoder"]
        frames, history, working = 1, 0, 0
        for level, (before, after) in enumerate(stages if decoder else stages[::-1]):  # From the latents' size up.
            frames *= 2 if moving and doubles_time[level] else 1
            area = height * width * 4**level
            history += (1 + moving) * area * (before + (convolutions - 1) * after)
            working = max(working, (each * frames + besides) * area * max(before, after))
        rearranged = 2 * 27 * max(self._vae_widths(decoder)) ** 2  # Copies of one weight.
        return history, working + rearranged
