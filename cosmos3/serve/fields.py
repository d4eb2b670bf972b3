"""From vLLM-Omni's and OpenAI's field names to ours. The result is plain JSON, so a job can be stored and run again."""

import base64
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from cosmos3.errors import warn
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.deploy import RENAMED
from cosmos3.request.hints import HINTS
from cosmos3.request.reasoning import UPSAMPLING
from cosmos3.request.sources import PATH_FIELDS
from cosmos3.serve import neutral
from cosmos3.serve.errors import bad
from cosmos3.serve.media import Uploads
from cosmos3.serve.service import MAX_DEPTH, check_nested, load_json, parse_object

WITHOUT_EFFECT = {
    "max_sequence_length": "prompts are never cut",
    "system_prompt": "use_system_prompt adds the one that the model was trained with",
    "video_codec_options": "video_save_quality sets the encoder's quality",
    "return_stage_metrics": "/metrics has the server's figures",
    "format_prompt_as_json": "action_caption sets the form of an action's caption",
}
# A scheduler's config chooses a class to run; the others would name the server's files.
REFUSED = ("scheduler", "name", "num_outputs", "output_dir", *PATH_FIELDS)
FILE_FIELDS = {"action_path": ".json", "action_stats_path": ".json", "sound_path": ".wav"}
JSON_FIELDS = (
    "extra_params",
    "extra_args",
    "video_params",
    "lora",
    "image_reference",
    "video_reference",
    "additional_config",
    *POLICY_KEYS,
)
SWITCHES = ("guardrails", "stream", UPSAMPLING, *HINTS)  # No schema turns a form's text into these booleans.
REFERENCES = ("input_reference", "input_references", "image_reference", "video_reference")


def from_form(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """OpenAI's client flattens nested values to `a[b][c]` and `a[b][]`, and vLLM-Omni's clients send JSON."""
    fields: dict[str, Any] = {}
    for key, value in items:
        if value == "" and key not in ("prompt", "negative_prompt"):  # As FastAPI reads a form: left blank.
            continue
        *parents, leaf = path = re.findall(r"[^\[\]]+", key) or [key]
        if len(path) > MAX_DEPTH:
            raise bad(path[0], f"is nested more than {MAX_DEPTH} deep.")
        if len(path) > 1 and isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = load_json(value)
        elif key in JSON_FIELDS and isinstance(value, str):
            value = parse_object(value, key)
        elif key in SWITCHES and value in ("true", "false", "True", "False"):
            value = value.lower() == "true"
        elif key not in (*REFERENCES, *FILE_FIELDS, "control_reference") and not isinstance(value, str):
            raise bad(key, "must be text, not an upload.")
        target = fields
        for parent in parents:
            if not isinstance(target := target.setdefault(parent, {}), dict):
                raise bad(parent, "is given twice. Send it once, as JSON.")
        if key.endswith("[]") and isinstance(target.setdefault(leaf, []), list):
            target[leaf].append(value)
        elif target.setdefault(leaf, value) is not value:
            raise bad(key, "is given twice. Keep one.")
    check_nested(fields, "body")
    return fields


def translate(sent: Mapping[str, Any], uploads: Uploads) -> dict[str, Any]:
    """Paths in the result are names in the uploads."""
    sent = dict(sent)
    if not isinstance(sent.get("prompt"), str):
        raise bad("prompt", "is required, and must be text.")
    shape, *extras = (_take_object(sent, key) for key in ("video_params", "extra_args", "extra_params"))
    fields = {RENAMED.get(k, k): v for layer in (shape, sent, *extras) for k, v in layer.items() if v is not None}
    fields = neutral.MEDIA.remove(fields)
    for name in fields.keys() & WITHOUT_EFFECT.keys():
        fields.pop(name)
        warn(f"{name} has no effect: {WITHOUT_EFFECT[name]}.")
    _take_action_file(fields)
    files = {name: fields.pop(name) for name in FILE_FIELDS if name in fields}
    for name in fields:
        if name in REFUSED or name.endswith(("_path", "_file")):
            raise bad(name, "is not accepted over HTTP. Send media as input_reference, and an adapter by its name.")
    fields |= {name: uploads.take(source, name, suffix=FILE_FIELDS[name]) for name, source in files.items()}
    _take_reference(fields, uploads)
    _take_controls(fields, uploads)
    _take_size(fields)
    _take_image_size(fields)
    fields.setdefault("seed", uploads.settings.defaults.fields.get("seed", secrets.randbits(31)))
    return fields


def _take_object(sent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := sent.pop(key, {}), dict):
        raise bad(key, "must be a JSON object.")
    return value


def _take_action_file(fields: dict[str, Any]) -> None:
    """SGLang takes an action file's object in place of the rows, and its `domain_names` beside them."""
    names = {"domain_names": fields.pop("domain_names")} if "domain_names" in fields else {}
    if not (names or isinstance(fields.get("actions"), dict)):
        return
    if "actions" not in fields or "action_path" in fields:
        raise bad("domain_names" if names else "action", "needs the rows in action, and no action_path beside them.")
    stored = given if isinstance(given := fields.pop("actions"), dict) else {"action": given}
    fields["action_path"] = "data:;base64," + base64.b64encode(json.dumps(stored | names).encode()).decode()


def _take_reference(fields: dict[str, Any], uploads: Uploads) -> None:
    given = [(name, fields.pop(name)) for name in REFERENCES if name in fields]
    if len(given) > 1:
        raise bad(given[1][0], f"and {given[0][0]} are both given. Keep one.")
    for name, source in given:
        if isinstance(source, dict):
            if len(source) != 1 or not source.keys() & {"image_url", "video_url"}:
                raise bad(name, "must hold image_url or video_url alone. There is no file store for a file_id.")
            [source] = source.values()
        fields["vision_path"] = uploads.take(source, name, "input_reference")


def _take_controls(fields: dict[str, Any], uploads: Uploads) -> None:
    hints = {name: fields[name] for name in HINTS if isinstance(fields.get(name), str | dict)}
    hints = {name: {"control_path": hint} if isinstance(hint, str) else dict(hint) for name, hint in hints.items()}
    upload, kind = fields.pop("control_reference", None), fields.pop("control_type", None)
    if (upload, kind) != (None, None):
        if upload is None or kind not in HINTS:
            raise bad("control_type", f"must be one of {', '.join(HINTS)}, and come with control_reference.")
        if hints.setdefault(kind, {}).setdefault("control_path", upload) is not upload:
            raise bad("control_reference", f"and {kind}'s control_path are both given. Keep one.")
    for name, hint in hints.items():
        if hint.get("control_path") is not None:
            hint["control_path"] = uploads.take(hint["control_path"], name)
    fields |= hints


def _take_size(fields: dict[str, Any]) -> None:
    if (size := fields.pop("size", "auto")) != "auto":
        if not (match := re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", str(size))):
            raise bad("size", f"is {size!r:.80}, but must be WIDTHxHEIGHT, such as 1280x720.")
        fields["width"], fields["height"] = int(match[1]), int(match[2])


def _take_image_size(fields: dict[str, Any]) -> None:
    """For actions, vLLM-Omni takes `resolution` as another name of `image_size`."""
    if fields.keys() & {"domain_name", "domain_id"} and "resolution" in fields:
        fields.setdefault("image_size", fields.pop("resolution"))
