"""The generator with the four splits applied, outermost first: branches, stages, tokens, weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.model.attention.branch import BlockAttention, BranchContext
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, PassPlan, paired_groups
from cosmos3.model.lora import Lora
from cosmos3.model.packing import Packing
from cosmos3.model.rope import Rope
from cosmos3.parallel.layout import Layout
from cosmos3.parallel.mesh import Mesh
from cosmos3.parallel.splits.guidance import deal_branches
from cosmos3.parallel.splits.sequence import attend_by_heads, own_heads, split_tokens
from cosmos3.parallel.splits.stages import feed_stages, run_stage

ALIGNMENT = 32  # Of a linear's sizes: the strictest that a format's matmul asks for.


@dataclass
class SplitGenerator(Generator):
    """One rank's part: its stage's blocks, cut by `split_block`, under a `narrowed` config.

    All ranks of the mesh call `evaluate` with the same arguments, and all get the whole result.
    """

    mesh: Mesh = field(kw_only=True)

    def evaluate(
        self, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int, lora: Lora | None
    ) -> list[list[Tensor]]:
        evaluate = partial(super().evaluate, plan=plan, chunk_rows=chunk_rows, lora=lora)
        groups = paired_groups(branches, plan.precision)
        return deal_branches(self.mesh.guidance, partial(feed_stages, self.mesh.pipeline, evaluate), groups)

    def run_blocks(
        self,
        x: Tensor,
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],
        plan: PassPlan,
        packing: Packing,
        lora: Lora | None,
    ) -> Tensor:
        def run(x: Tensor, rope: Rope, packing: Packing) -> Tensor:
            return run_stage(
                self.mesh.pipeline, lambda x: Generator.run_blocks(self, x, rope, contexts, plan, packing, lora), x
            )

        return split_tokens(self.mesh.sequence, run, x, rope, packing)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        contexts: Sequence[BranchContext],
        method: BlockAttention,
        packing: Packing,
    ) -> Tensor:
        def own(x: Tensor) -> Tensor:
            return own_heads(self.mesh.sequence, own_heads(self.mesh.tensor, x))

        contexts = [context._replace(keys=own(context.keys), values=own(context.values)) for context in contexts]
        attend = partial(super().attend, contexts=contexts, method=method, packing=packing)
        return attend_by_heads(self.mesh.sequence, attend, packing, q, k, v)


def check_layout(layout: Layout, config: ModelConfig) -> None:
    """Refuse a layout into which this model cannot be cut."""
    if config.video_temporal_causal and layout.ranks > 1:
        raise InputError(f"parallel: is {layout}, but a causal checkpoint runs on one device. Use replicas instead.")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    widths = (config.intermediate_size, heads * config.head_dim)
    cuts = [n for n in range(2, kv_heads + 1) if not kv_heads % n and not any(w % (n * ALIGNMENT) for w in widths)]
    own = heads // layout.tensor
    rules = (
        ("tensor", [1, *cuts], f"its {kv_heads} key/value heads and its MLP of {widths[0]} must divide evenly"),
        ("sequence", [n for n in range(1, own + 1) if not own % n], f"tensor x sequence must divide its {heads} heads"),
    )
    for axis, allowed, reason in rules:
        if (size := getattr(layout, axis)) not in allowed:
            choices = " or ".join(map(str, allowed))
            raise InputError(f"parallel: {axis}={size} does not suit this model, as {reason}. Use {choices}.")
    if layout.pipeline > (blocks := config.num_hidden_layers):
        raise InputError(f"parallel: pipeline={layout.pipeline}, but this model has {blocks} blocks. Use at most that.")
