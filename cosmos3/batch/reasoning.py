"""Planning the reasoner's part in a batch: it answers `reasoner` samples, and upsamples the prompts of others."""

import json
from dataclasses import replace

from cosmos3.batch.planning import Plan, Planner, input_digests
from cosmos3.batch.samples import Overrides, Resolver
from cosmos3.engine.interface import Conversation, Picture, TextJob
from cosmos3.engine.record import RESULTS_VERSION
from cosmos3.engine.text.language import VIDEO_FPS, sample_video
from cosmos3.engine.text.upsample import take_upsampling
from cosmos3.errors import warn
from cosmos3.media.read import read_image
from cosmos3.quant.tuned import write_policy
from cosmos3.request.files import Sample
from cosmos3.request.migrations import FORMAT_VERSION
from cosmos3.request.reasoning import REASONER, TEXT_FIELDS, UPSAMPLING, reasoning_of, without_reasoning
from cosmos3.request.sampling import DEFAULT_MAX_TOKENS, parse_sampling
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, media_kind, stack

DEFAULTS = {"max_new_tokens": DEFAULT_MAX_TOKENS, "do_sample": False, "video_fps": VIDEO_FPS}
SHARED_FIELDS = ("name", "prompt", "seed", "lora_path", "lora_scale", "extra")  # With a `Request`.
RESOLVED_FIELDS = (*SHARED_FIELDS, "prompt_path", "num_outputs", "policy")
NO_VIDEO = dict.fromkeys(("num_frames", "height", "width", "fps", "num_inference_steps", "guidance_scale"))


class ReasoningPlanner:
    """Takes the reasoner's fields out of each sample, and leaves the rest of one that makes media to `planner`."""

    def __init__(self, planner: Planner, overrides: Overrides) -> None:
        self.planner, self.overrides = planner, overrides
        plain = Overrides(without_reasoning(overrides.config), without_reasoning(overrides.flags))
        self.resolver = Resolver(plain, planner.checkpoint.profile)

    def sample(self, sample: Sample) -> list[Plan]:
        source, config = sample.config.source, without_reasoning(sample.config)
        given = stack([self.overrides.config, sample.config, self.overrides.flags], source)
        aside = reasoning_of(given)
        if aside.get(REASONER):
            for name in sorted(config.fields.keys() - {*RESOLVED_FIELDS, "vision_path"} | aside.keys() & {UPSAMPLING}):
                warn(f"{source}: {name} has no effect when model_mode is reasoner.")
            shared = replace(config, fields={k: v for k, v in config.fields.items() if k in RESOLVED_FIELDS})
            return [self._question(given, request) for request in self.resolver(replace(sample, config=shared))]
        sampling = take_upsampling(aside, source)
        for name in aside.keys() & sample.config.fields.keys():
            warn(f"{source}: {name} has no effect unless model_mode is reasoner.")
        plans = self.planner.sample(replace(sample, config=config), self.resolver)
        if sampling is not None and self.planner.dry_run:
            warn(f"{source}: a dry run shows the prompt before {UPSAMPLING}.")
            return [replace(plan, is_complete=False) for plan in plans]
        return [replace(plan, upsampling=sampling) for plan in plans]

    def _question(self, given: ConfigSource, request: Request) -> Plan:
        """`request` has the fields that all samples share, resolved."""
        own = DEFAULTS | {name: given.fields[name] for name in TEXT_FIELDS if name in given.fields}
        if not request.prompt.strip():
            raise given.error("prompt", "is empty, so there is nothing to answer. Write one.")
        if not isinstance(own["do_sample"], bool):
            raise given.error("do_sample", "must be true or false.")
        if type(own["video_fps"]) not in (int, float) or not 0 < own["video_fps"] <= 1000:
            raise given.error("video_fps", "must be a positive number.")
        settings = {name: value for name, value in own.items() if name not in DEFAULTS}
        settings |= {"max_tokens": own["max_new_tokens"], "seed": request.seed}
        sampling = parse_sampling(settings, given.source, {"max_tokens": "max_new_tokens"})
        if not own["do_sample"]:
            for name in sorted(own.keys() & {"temperature", "top_k", "top_p"}):
                warn(f"{given.source}: {name} has no effect without do_sample.")
            sampling = sampling.model_copy(update={"temperature": 0.0})
        if (path := given.fields.get("vision_path")) is not None and media_kind(path) is None:
            raise given.error("vision_path", f"is {path}, which is neither an image nor a video, by its suffix.")
        request, source = request.model_copy(update={"vision_path": path}), self.planner.checkpoint.source
        absent = self.planner.absent(given.source, request.media_paths)
        reasoner = request.policy and request.policy.reasoner
        job = TextJob(request.prompt, sampling, 1, reasoner, request.lora_path, request.lora_scale)  # type: ignore[arg-type]
        record = {
            **{"format_version": FORMAT_VERSION, "mode": REASONER, "vision_path": path},
            **{name: getattr(request, name) for name in SHARED_FIELDS} | own | NO_VIDEO,
            **(write_policy(request.policy) if request.policy else {}),
            "precision_trace": [],
            "run": {
                **{"model": source.name, "revision": source.revision, "commit": source.commit},
                "dtype": self.planner.placement.dtype_name,
                "input_sha256": None if absent else input_digests(request),
                "results_version": RESULTS_VERSION,
            },
        }
        return Plan(request, json.loads(json.dumps(record)), question=job, is_complete=not absent)


def picture_at(path: str, video_fps: float = VIDEO_FPS) -> Picture:
    return Picture([read_image(path)]) if media_kind(path) == "image" else sample_video(path, video_fps)


def read_question(plan: Plan) -> TextJob:
    assert plan.question is not None
    content: list[Picture | str] = [plan.request.prompt]
    if (path := plan.request.vision_path) is not None:
        content.insert(0, picture_at(path, plan.record["video_fps"]))
    return replace(plan.question, prompt=Conversation([{"role": "user", "content": content}]))
