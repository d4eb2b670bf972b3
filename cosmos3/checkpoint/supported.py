"""Settings that change the maths and that we do not implement. Such checkpoints have Nano's tensors, and would load."""

import json
import re
from pathlib import Path
from typing import Any

from cosmos3.checkpoint.manifest import MANIFEST
from cosmos3.errors import InputError

# The values that we run. Absent or null is always one. A dot leads into a block.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "video_temporal_causal": (False,),
    "joint_attn_implementation": ("two_way",),
    "backbone_type": ("cosmos3_edge_nemotron_dense",),
    "natten_parameter_list": ([],),
    "use_sliding_window": (False,),
    "qk_norm_for_diffusion": (True,),
    "position_embedding_type": ("unified_3d_mrope",),
    "rope_scaling.rope_type": ("default", "mrope"),
    "rope_scaling.type": ("default", "mrope"),
    "rope_scaling.mrope_interleaved": (True,),
    "temporal_compression_factor": (4,),
    "temporal_compression_factor_sound": (1,),
}
# With a manifest, these take the place of the values above, and the names are not those of other models.
CAUSAL: dict[str, tuple[Any, ...]] = {"video_temporal_causal": (True,), "joint_attn_implementation": ("three_way",)}
CAUSAL_NAMES = (MANIFEST, "Cosmos3NanoSimBimanualPipeline", "Cosmos3NanoSimTransferPipeline")
OTHER_MODELS = re.compile(r"cosmos3_nano_sim_.*|cosmos_dreams|multiview|Cosmos3(NanoSim|Multiview).*")
SUPPORTED = (
    "Use nvidia/Cosmos3-Nano, -Super or -Edge; -Nano-Policy-DROID or -Edge-Policy-DROID; -Super-Text2Image or "
    "-Super-Image2Video, or their -4Step; -Nano-Sim-Bimanual or -Nano-Sim-Transfer; or a fine-tuned or quantized "
    "copy of one."
)


def check_supported(stored: dict[str, Any], file: Path, is_causal: bool = False) -> None:
    """For `transformer/config.json` and `model_index.json`. Names all that is wrong with one at once."""
    flat = stored | {
        f"{k}.{name}": v for k, block in stored.items() if type(block) is dict for name, v in block.items()
    }
    found = [
        f"{name}: {json.dumps(flat[name]):.60}"
        for name, values in (IMPLEMENTED | CAUSAL if is_causal else IMPLEMENTED).items()
        if flat.get(name) not in (None, *values)
    ]
    own = CAUSAL_NAMES if is_causal else ()
    found += [name for name, block in stored.items() if block and OTHER_MODELS.fullmatch(name) and name not in own]
    if OTHER_MODELS.fullmatch(name := str(stored.get("_class_name"))) and name not in own:
        found.append(f"_class_name: {name}")
    if found:
        raise InputError(f"{file}: cosmos3 does not implement {', '.join(found)}. {SUPPORTED}")
