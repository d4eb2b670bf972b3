"""The video and image routes take [request fields](request-fields.md), and the names of OpenAI and vLLM-Omni.

Send them at the top level, or in `extra_params` or `extra_args`. The exceptions are `scheduler`, `name`, `num_outputs`,
and any path that is not listed below. A field that you leave out takes the server's default, and then that of the
`vllm-omni` preset. HTTP adds these fields:

- `size` is `WIDTHxHEIGHT`. The default preset stretches an input image to it, which `image_fit` changes.
- `seconds` sets the length, if `num_frames` is absent.
- `input_reference`, `image_reference` or `video_reference` is the input image or video. It is an upload, or
  `{"image_url": ...}` or `{"video_url": ...}`.
- `control_reference` is a transfer's control video, and `control_type` names its hint.
- `action_path`, `action_stats_path`, `sound_path` and a hint's `control_path` take a data URL, or a path or URL that
  the server [allows](#access).
- `generate_sound`, `action_mode`, `action`, `action_fps`, `use_duration_template` and `use_resolution_template` are
  vLLM-Omni's names for our fields. Unlike in vLLM-Omni, a plain action prompt is put into the JSON caption that the
  model was trained on.
- For a causal checkpoint, `action` may hold the object of an action file, or the rows with `domain_names` beside it.
- `model` may name an adapter, and so may `lora`, as `{"name": ..., "scale": ...}`. Neither takes a path.
- `guardrails: false` skips the safety checks for this request. `true` cannot turn them on if the server has none.
- `prompt_upsampling` has the model rewrite the prompt first. The reply then has the `revised_prompt`.
"""

import binascii
import io
import json
import re
import secrets
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from cosmos3.errors import InputError, collect_warnings, warn
from cosmos3.request.locations import FAILURES, is_url, open_url, save
from cosmos3.request.schema import HINTS
from cosmos3.request.sources import PATH_FIELDS, RENAMED
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.parsing import UnsupportedFields, neutral, without_nulls
from cosmos3.serve.service import Settings

UNSUPPORTED = UnsupportedFields(
    harmless=neutral("guidance_scale_2 boundary_ratio short_edge layers bot_task sys_type style")  # For other models.
    | neutral("true_cfg_scale strength frame_interpolation_exp frame_interpolation_scale", 1)
    | neutral("enable_frame_interpolation vae_use_slicing vae_use_tiling store", False)
    | neutral("frame_interpolation_model_path complexity frame_duration_ms")
    | neutral("quality background moderation", "auto")
    | neutral("start_time_seconds partial_images", 0)
    | {"generator_device": ("cpu",), "input_fidelity": ("low",)},
    essential=neutral("num_outputs_per_prompt frame_count", 1)
    | neutral("audio_reference mask markup previous_request_id encrypted_edit_state")
    | {"svg": (False,)},
)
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
REFERENCES = ("input_reference", "input_references", "image_reference", "video_reference")
IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"BM", b"II*\0", b"MM\0*")


@dataclass(frozen=True)
class Uploads:
    """One request's files: sent with it, or from where the operator allowed. No name that a user chose is a path."""

    settings: Settings
    folder: Path

    def take(self, source: Any, param: str, name: str | None = None, suffix: str | None = None) -> str:
        """Copy an open file, bytes, a data URL, a URL or a path into the folder, and return the copy's name."""
        path = self.folder / (name or param)
        limit = self.settings.limits.body_bytes
        try:
            if not save(self._open(source, param), path, limit):
                raise ApiError(413, f"{param} is over the limit of {limit:,} bytes.", param)
        except FAILURES as error:
            raise bad(param, f"cannot be read ({getattr(error, 'strerror', None) or error}).") from None
        with path.open("rb") as file:
            head = file.read(12)
        # The layers below tell an image from a video by the suffix, and then go by the content.
        suffix = suffix or (".png" if head.startswith(IMAGE_MAGIC) or head[8:] == b"WEBP" else ".mp4")
        return path.rename(path.with_name(path.name + suffix)).name

    @contextmanager
    def hidden(self, param: str | None = None) -> Iterator[None]:
        """Keep the folder out of errors and warnings, which then name the field."""
        warnings: list[str] = []
        try:
            with collect_warnings(warnings):
                yield
        except (InputError, ApiError) as error:
            failure = ApiError.of(InputError(self._hide(str(error))) if isinstance(error, InputError) else error)
            raise ApiError(failure.status, self._hide(failure.message), param or failure.param) from None
        for warning in warnings:
            warn(self._hide(warning))

    def _hide(self, text: str) -> str:
        """The copy's suffix is our guess, so it goes too."""
        return re.sub(rf"{re.escape(str(self.folder))}/([\w.]+)\.\w+", r"\1", text)

    def _open(self, source: Any, param: str) -> IO[bytes]:
        if hasattr(source, "read"):
            return source
        if isinstance(source, bytes):
            return io.BytesIO(source)
        if not isinstance(source, str):
            raise bad(param, "must be an upload or a URL.")
        if source.startswith("data:"):
            start = source.find(",") + 1
            if not source.endswith(";base64,", 0, start):
                raise bad(param, "must be a data URL in base64.")
            return io.BytesIO(binascii.a2b_base64(source[start:]))
        if self.settings.uploads_only:
            raise bad(param, "is a path or a URL, which are not read here. Send the file itself, as a data URL.")
        if is_url(source):
            return open_url(source, lambda url: self._check_host(url, param))
        local = urllib.request.url2pathname(urlsplit(source).path) if source.startswith("file:") else source
        path = Path(local).resolve()  # Through links and `..`, before the comparison.
        if not any(path.is_relative_to(folder.resolve()) for folder in self.settings.allowed_folders):
            raise bad(param, "is a path outside the folders of --allowed-local-media-path. Upload the file.")
        if not path.is_file():
            raise bad(param, "names no file.")
        return path.open("rb")

    def _check_host(self, url: str, param: str) -> None:
        parts = urlsplit(url)
        allowed = {host.lower() for host in self.settings.allowed_hosts}
        # Parsers disagree on the host where there is an `@`, or a port that is no number, for which `port` raises.
        plain = is_url(url) and "@" not in parts.netloc and parts.port != 0
        if not plain or allowed.isdisjoint((parts.hostname, parts.netloc.lower())):
            raise bad(param, "is on a host that is not in --allowed-media-domains. Upload the file.")


@contextmanager
def temporary_uploads(settings: Settings) -> Iterator[Uploads]:
    with tempfile.TemporaryDirectory(prefix="cosmos3-") as folder:
        yield Uploads(settings, Path(folder))


def translate(sent: Mapping[str, Any], uploads: Uploads) -> dict[str, Any]:
    """Paths in the result are names in the uploads."""
    sent = dict(sent)
    if not isinstance(sent.get("prompt"), str):
        raise bad("prompt", "is required, and must be text.")
    for key in ("video_params", "extra_args", "extra_params"):
        if not isinstance(sent.get(key, {}), dict):
            raise bad(key, "must be a JSON object.")
    fields: dict[str, Any] = {}
    for layer in (sent.pop("video_params", {}), sent, sent.pop("extra_args", {}), sent.pop("extra_params", {})):
        fields |= {RENAMED.get(name, name): value for name, value in without_nulls(layer).items()}
    fields = UNSUPPORTED.remove(fields)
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
    fields.setdefault("seed", uploads.settings.defaults.fields.get("seed", secrets.randbits(31)))
    return fields


def _take_action_file(fields: dict[str, Any]) -> None:
    """SGLang takes an action file's object in place of the rows, and its `domain_names` beside them."""
    names = {"domain_names": fields.pop("domain_names")} if "domain_names" in fields else {}
    if not (names or isinstance(fields.get("actions"), dict)):
        return
    if "actions" not in fields or "action_path" in fields:
        raise bad("domain_names" if names else "action", "needs the rows in action, and no action_path beside them.")
    given = fields.pop("actions")
    stored = given if isinstance(given, dict) else {"action": given}
    fields["action_path"] = json.dumps(stored | names).encode()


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
    upload = fields.pop("control_reference", None)
    kind = fields.pop("control_type", None)
    if upload is not None or kind is not None:
        if upload is None or kind not in HINTS:
            raise bad("control_type", f"must be one of {', '.join(HINTS)}, and come with control_reference.")
        if hints.setdefault(kind, {}).setdefault("control_path", upload) is not upload:
            raise bad("control_reference", f"and {kind}'s control_path are both given. Keep one.")
    for name, hint in hints.items():
        if hint.get("control_path") is not None:
            hint["control_path"] = uploads.take(hint["control_path"], name)
    fields |= hints


def _take_size(fields: dict[str, Any]) -> None:
    size = fields.pop("size", "auto")
    if match := re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", str(size)):
        fields["width"], fields["height"] = map(int, match.groups())
    elif size != "auto":
        raise bad("size", f"is {size!r:.80}, but must be WIDTHxHEIGHT, such as 1280x720.")
    if fields.keys() & {"domain_name", "domain_id"} and "resolution" in fields:  # vLLM-Omni's other name for it.
        fields.setdefault("image_size", fields.pop("resolution"))
