"""Putting a LoRA adapter on a model's device."""

import copy

from cosmos3.checkpoint.lora import linear_places, read_adapters
from cosmos3.checkpoint.names import TOWERS
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter, Lora


def load_lora(path: str, scale: float, heads: Heads) -> Lora:
    """For the model that `heads` belongs to, on its device and in its dtype."""
    config, like = heads.config, heads.proj_in.weight
    blocks: dict[str, list[dict[str, dict[str, Adapter]]]] = {
        tower: [{} for _ in range(config.num_hidden_layers)] for tower in TOWERS
    }
    places, merged = linear_places(config), None
    for name, (down, up) in read_adapters(path, config).items():
        if place := places.get(name):
            group = blocks[place.tower][place.block].setdefault(place.group, {})
            group[place.linear] = Adapter(down.to(like), (scale * up).to(like))
        else:
            merged = merged or copy.deepcopy(heads)
            weight = merged.get_parameter(f"{name}.weight")
            weight.add_((scale * up @ down).to(weight))
    return Lora(blocks["reasoner"], blocks["generator"], merged)
