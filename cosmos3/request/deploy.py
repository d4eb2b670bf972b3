"""`--config` also takes a deploy file of vLLM-Omni with one entry in `stages`, and follows its `base_config`.

The precision policy is the stage's `additional_config`, merged from `engine_extras`, the stage itself and
`engine_args`, where the later wins. `default_sampling_params` and its `extra_args` become request fields. Any other
setting, such as `devices` or `guardrails`, has no effect and is named in a warning.
"""

from functools import reduce
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError, warn
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.documents import as_mapping, read_mapping
from cosmos3.request.sources import FIELDS

RENAMED = {
    "action": "actions",
    "action_fps": "fps",
    "frame_rate": "fps",
    "action_mode": "mode",
    "generate_sound": "enable_sound",
    "sound_gen": "enable_sound",
    "audio_duration": "sound_duration",
    "use_duration_template": "add_duration_template",
    "use_resolution_template": "add_resolution_template",
}
DEPLOY_KEYS = ("stages", "base_config")
TOPOLOGY = ("pipeline", "async_chunk", "distributed_executor_backend", "stage_id", "model_class_name")  # Always one.
FLAGS = {"guardrails": "--guardrails or --no-guardrails", "dtype": "--dtype", "devices": "--device or --parallel"}


def deployed_fields(path: Path) -> dict[str, Any]:
    """The policy and the default request fields of its one stage. Whatever else it sets is named in a warning."""
    document = _with_bases(path, ())
    own = document.pop("stages")

    def take(mapping: dict[str, Any], key: str) -> dict[str, Any]:
        return dict(as_mapping(mapping.pop(key, None) or {}, f"{path}: {key}"))

    extras, arguments = take(own, "engine_extras"), take(own, "engine_args")
    stage = reduce(_merged, (document, extras, own, arguments))  # Weakest first.
    fields = {key: stage.pop(key) for key in ("additional_config", *POLICY_KEYS) if key in stage}
    sampling, model = take(stage, "default_sampling_params"), take(stage, "model_config")
    extra = take(sampling, "extra_args")
    for key, value in (sampling | extra).items():
        if key == "format_prompt_as_json":
            fields["action_caption"] = "json" if value else "text"
        elif (name := RENAMED.get(key, key)) in FIELDS:
            fields[name] = value
        else:
            stage[key] = value
    for key in stage | model:
        if key not in TOPOLOGY:
            warn(f"{path}: {key} has no effect here." + (f" Use {FLAGS[key]}." if key in FLAGS else ""))
    return fields


def _with_bases(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """`stages` in the result is the one stage."""
    document = read_mapping(path)
    if path.resolve() in children:
        raise InputError(f"{path}: base_config leads back to this file. Remove it.")
    stages = document.get("stages") or [{}]
    if not isinstance(stages, list) or len(stages) != 1:
        raise InputError(f"{path}: stages must be a list of one stage, as Cosmos3 runs in one. Keep that one.")
    document["stages"] = as_mapping(stages[0], f"{path}: stages")
    if (base := document.pop("base_config", None)) is None:
        return document
    return _merged(_with_bases(path.parent / str(base), (*children, path.resolve())), document)


def _merged(weaker: Any, stronger: Any) -> Any:
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {key: _merged(weaker.get(key), value) for key, value in stronger.items()}
