"""Samples whose `model_mode` is `reasoner`: a prompt and perhaps a picture in, text out."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cosmos3.batch.destinations import FileId, file_ids, names_a_file
from cosmos3.batch.planning import input_digests
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.interface import Completion, Conversation, Picture, TextJob
from cosmos3.engine.text.pictures import VIDEO_FPS, sample_video
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import check_writable, write_text
from cosmos3.media.fetch import digest, local_file
from cosmos3.media.read import read_image
from cosmos3.quant.tuned import write_policy
from cosmos3.request.documents import read_mapping
from cosmos3.request.files import FORMAT_VERSION
from cosmos3.request.reasoning import REASONER, TEXT_FIELDS
from cosmos3.request.sampling import DEFAULT_MAX_TOKENS, parse_sampling
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, media_kind
from cosmos3.runtime.placement import Placement

DEFAULTS = {"max_new_tokens": DEFAULT_MAX_TOKENS, "do_sample": False, "video_fps": VIDEO_FPS}
SHARED_FIELDS = ("name", "prompt", "seed", "lora_path", "lora_scale", "extra")  # With a `Request`.
NO_VIDEO = dict.fromkeys(("num_frames", "height", "width", "fps", "num_inference_steps", "guidance_scale"))


@dataclass(frozen=True)
class Question:
    job: TextJob  # Its prompt is the text alone.
    record: dict[str, Any]

    @classmethod
    def of(
        cls, given: ConfigSource, like: Request, checkpoint: Checkpoint, placement: Placement, dry_run: bool
    ) -> "Question":
        """`like` has the fields that all samples share, resolved."""
        own = DEFAULTS | {name: given.fields[name] for name in TEXT_FIELDS if name in given.fields}
        if not like.prompt.strip():
            raise given.error("prompt", "is empty, so there is nothing to answer. Write one.")
        if not isinstance(own["do_sample"], bool):
            raise given.error("do_sample", "must be true or false.")
        if type(own["video_fps"]) not in (int, float) or not 0 < own["video_fps"] <= 1000:
            raise given.error("video_fps", "must be a positive number.")
        settings = {name: value for name, value in own.items() if name not in DEFAULTS}
        settings |= {"max_tokens": own["max_new_tokens"], "seed": like.seed}
        sampling = parse_sampling(settings, given.source, {"max_tokens": "max_new_tokens"})
        if not own["do_sample"]:
            for name in sorted(own.keys() & {"temperature", "top_k", "top_p"}):
                warn(f"{given.source}: {name} has no effect without do_sample.")
            sampling = sampling.model_copy(update={"temperature": 0.0})
        if (path := given.fields.get("vision_path")) is not None and media_kind(path) is None:
            raise given.error("vision_path", f"is {path}, which is neither an image nor a video, by its suffix.")
        reasoner = like.policy and like.policy.reasoner
        job = TextJob(like.prompt, sampling, 1, reasoner, like.lora_path, like.lora_scale)  # type: ignore[arg-type]
        digests = None if dry_run else input_digests(like) | ({"vision_path": digest(local_file(path))} if path else {})
        source = checkpoint.source
        run = {"model": source.name, "revision": source.revision, "commit": source.commit}
        record = {
            **{"format_version": FORMAT_VERSION, "mode": REASONER, "vision_path": path},
            **{name: getattr(like, name) for name in SHARED_FIELDS} | own | NO_VIDEO,
            **(write_policy(like.policy) if like.policy else {}),
            "precision_trace": [],
            "run": run | {"dtype": placement.dtype_name, "input_sha256": digests},
        }
        return cls(job, json.loads(json.dumps(record)))

    def read(self) -> TextJob:
        content: list[Picture | str] = [self.record["prompt"]]
        if (path := self.record["vision_path"]) is not None:
            is_image = media_kind(path) == "image"
            content.insert(0, Picture([read_image(path)]) if is_image else sample_video(path, self.record["video_fps"]))
        return replace(self.job, prompt=Conversation([{"role": "user", "content": content}]))

    def files(self, output: Path) -> list[Path]:
        """The record, the text, and in a folder the framework's summary."""
        if output.suffix.lower() == ".txt":
            return [output.with_suffix(".json"), output]
        if names_a_file(output):
            raise InputError(f"{output}: the reasoner writes text. Give -o a .txt file or a folder.")
        names = ("sample_args.json", "reasoner_text.txt", "sample_outputs.json")
        return [output / self.record["name"] / name for name in names]

    def is_pending(self, output: Path, overwrite: bool, inputs: Collection[FileId]) -> bool:
        """Refuses to write where that would lose something."""
        files, stored = self.files(output), dict[str, Any]()
        with suppress(InputError):
            stored = read_mapping(files[0])
        if stored == self.record and all(path.is_file() for path in files):
            return False
        for path in files:
            if not file_ids([path]).isdisjoint(inputs):
                raise InputError(f"{path}: is an input, and would be overwritten. Choose another output with -o.")
            check_writable(path, overwrite or stored == self.record)
        return True

    def write(self, output: Path, completion: Completion) -> Path:
        record, text, *summary = self.files(output)
        if completion.finish_reason == "length":
            warn(f"{self.record['name']}: the text was cut off at max_new_tokens.")
        text.unlink(missing_ok=True)  # So that the new record never stands beside an old text.
        _write_json(record, self.record)
        write_text(text, completion.text)
        outputs = [{"content": {"reasoner_text": completion.text}, "files": [text.name]}]
        for path in summary:
            status = {"status": "success", "message": None, "stack_trace": None}
            _write_json(path, {"args": self.record, **status, "outputs": outputs})
        return text


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
