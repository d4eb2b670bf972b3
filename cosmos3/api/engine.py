"""The calls that a pipeline, an engine and replicas share, and what they return."""

import base64
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.api import call
from cosmos3.api.call import SOURCE
from cosmos3.api.rollout import Rollout
from cosmos3.engine.interface import Conversation, Engine, JobFuture, MediaJob, Output, Picture, TextJob
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.errors import InputError, suggest
from cosmos3.media.atomic import atomic_group, check_writable, write_text
from cosmos3.media.colour import as_viewed
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import SUFFIXES, check_format, clip_of, encode
from cosmos3.parallel.workers import lead_or_follow
from cosmos3.pipelines.resolve import resolve_defaults
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.request.sources import ConfigSource, stack
from cosmos3.request.text import parse_sampling
from cosmos3.runtime.placement import Placement

if TYPE_CHECKING:  # It imports diffusers, which is slow.
    from cosmos3.pipelines.stochastic import Trajectory

OUTPUTS = ("frames", "latents", *SUFFIXES)


@dataclass
class Cosmos3Output:
    """One result. A call of a pipeline shapes its parts as diffusers does, and `generate` gives NumPy arrays."""

    video: Any
    """The frames, the latents, or the bytes of a file, as the call asked."""
    sound: Any
    """The sound, if any was made."""
    action: Any
    """The predicted actions, if the mode makes any."""
    record: dict[str, Any] = field(repr=False)
    """The [run record](files.md#run-records), which holds all that is needed to repeat the run."""
    trajectory: "Trajectory | None" = field(default=None, repr=False)
    """With `rollout=True`, the latents and the log-probabilities of the steps."""
    suffix: str | None = None
    """The file's ending, if `video` is a file's bytes."""

    @classmethod
    def of(cls, output: Output, suffix: str | None = None) -> Self:
        return cls(output.content, output.sound, output.action, output.record, output.trajectory, suffix)

    @property
    def content(self) -> Any:
        """Another name for `video`."""
        return self.video

    @property
    def precision_trace(self) -> list[str]:
        """The precision that each step ran at."""
        return self.record["precision_trace"]

    def __getitem__(self, key: str | int) -> Any:
        """As diffusers' outputs allow: by name, or by position among the parts that are present."""
        parts = {"video": self.video, "sound": self.sound, "action": self.action}
        present = {name: part for name, part in parts.items() if part is not None}
        return present[key] if isinstance(key, str) else tuple(present.values())[key]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write an MP4, GIF, PNG or JPEG, by the name's ending. A name that ends in `.json` gets the run record.

        Predicted actions go beside a clip as `.action.json`, and into the record as `run.action`.
        """
        path = Path(path)
        check_writable(path, overwrite, "overwrite=True")
        actions = self.action[0] if isinstance(self.action, list) else self.action
        predicted = {} if actions is None else {"action": actions.tolist()}
        if path.suffix.lower() == ".json":
            record = self.record | {"run": self.record["run"] | predicted}
            write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
            return path
        if getattr(self.video, "ndim", 0) == 5:
            raise InputError(f"{path}: latents cannot be saved as pictures. Call with another output_type.")
        if self.suffix is None:
            check_format(path, len(self.video), self.sound is not None)
        elif path.suffix.lower() != self.suffix:
            raise InputError(f"{path}: this output is a {self.suffix} file already. Give a name with that ending.")
        beside = [path.with_suffix(".action.json")] if predicted else []
        with atomic_group([*beside, path]) as scratch, scratch[path].open("wb") as file:
            for actions_path in beside:
                check_writable(actions_path, overwrite, "overwrite=True")
                scratch[actions_path].write_text(json.dumps(predicted["action"], indent=2) + "\n")
            self._write(file, path.suffix)
        return path

    def _repr_html_(self) -> str | None:
        """How a notebook shows it."""
        if getattr(self.video, "ndim", 0) == 5:
            return None
        suffix = self.suffix or (".png" if len(self.video) == 1 else ".mp4")
        file = io.BytesIO()
        self._write(file, suffix)
        data = base64.b64encode(file.getvalue()).decode()
        if suffix == ".mp4":
            return f'<video src="data:video/mp4;base64,{data}" controls autoplay loop muted height="256"></video>'
        return f'<img src="data:image/{suffix[1:]};base64,{data}" alt="The generated picture">'

    def _write(self, file: BinaryIO, suffix: str) -> None:
        if self.suffix is None:
            sound = self.sound.float().cpu().numpy() if isinstance(self.sound, Tensor) else self.sound
            encode(clip_of(self._chunks(), sound, self.record), file, suffix)
        else:
            file.write(self.video)

    def _chunks(self) -> Iterator[np.ndarray]:
        for frame in self.video:
            if isinstance(frame, Tensor):
                yield to_bytes(frame[None])
            elif isinstance(frame, np.ndarray) and frame.dtype != np.uint8:
                yield to_bytes(torch.tensor(frame).permute(2, 0, 1)[None])
            else:
                yield np.asarray(frame)[None]


class Frontend:
    """What a pipeline, an engine and replicas have in common. Make one with `from_pretrained`, and end it with `close`
    or a `with` block.

    `generate` and `chat` return a `concurrent.futures.Future`. Its `cancel()` also stops a request that is running, and
    its `progress` has the `step` and `total` of a clip that has begun. Its callbacks run on the engine's thread, so
    keep them short. A pipeline's futures are already done when they are returned.
    """

    def __init__(self, engine: Engine, loader: Loader | None = None, defaults: ConfigSource | None = None) -> None:
        self.engine, self.loader = engine, loader
        self.defaults = defaults or ConfigSource("from_pretrained")

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        quantization: str | None = None,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        additional_config: Mapping[str, Any] | Cosmos3MixedPrecisionConfig | None = None,
        enable_safety_checker: bool | None = None,
        safety_checker: Any = None,
        max_memory: str | int | None = None,
        compile: bool = False,
        parallel: str | Mapping[str, int] | None = None,
        max_queue: int = Capacity.max_queue,
        cache_tokens: int | None = None,
        torch_dtype: torch.dtype | None = None,
        device_map: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        **hosting: Any,
    ) -> Self:
        """Load a folder, a Hub repository, "tiny-world" or "tiny-sim". With no name, load tiny-world in FP8.

        - `revision`, `token`, `local_files_only` and `cache_dir` mean what they do on the Hugging Face Hub.
        - `device` and `dtype` default to bfloat16 on the GPU if there is one, and else to float32 on the CPU.
          diffusers' `device_map` and `torch_dtype` are other names for them.
        - `quantization` is "fp8" or "int8". It quantizes a dense checkpoint as it loads, with no calibration.
        - `additional_config` is the precision policy of every call: a `Cosmos3MixedPrecisionConfig`, or a mapping such
          as `{"cosmos3_mixed_precision": {"first_steps": 5}}`.
        - `enable_safety_checker` turns the guardrail on or off, and by default it is on if it is installed.
          `safety_checker` is your own checker, to use in place of NVIDIA's.
        - `max_memory`, such as "16GB", is the memory that runs must fit. `compile` uses `torch.compile`.
        - `parallel`, such as "guidance=2,sequence=4", shares each clip among GPUs. Under `torchrun`, this method then
          returns only on rank 0. The other ranks work for it, and exit when it does.
        - `max_queue` is how many requests an engine holds. A full queue refuses `generate` and `chat`, while the steps
          of a rollout wait.
        - `cache_tokens` is the size of the cache of prompts, which a pipeline has only during a `chat`.
        - `hosting` stands for the further arguments of `Cosmos3Replicas`.
        """
        if device_map not in (None, "auto", "cpu") and not str(device_map).startswith("cuda"):
            raise InputError(f"device_map is {device_map!r}. Name one device, and pass max_memory= to fit it.")
        device = device_map if device is None else device
        placement = Placement.choose(device, dtype or torch_dtype, max_memory, compile, parallel)
        start = cls._host(placement, **hosting)
        defaults = call.parse_call({"additional_config": additional_config}, "from_pretrained")
        capacity = Capacity(max_queue=max_queue, cache_tokens=cache_tokens)
        hub = {"token": token, "local_files_only": local_files_only, "cache_dir": cache_dir}
        loader = Loader.open(
            path_or_hub_name, revision, placement, enable_safety_checker, capacity, safety_checker, quantization, **hub
        )
        resolve_defaults(defaults, "python", loader.checkpoint.profile)  # Refuses a policy that does not suit it.
        return cls(start(loader), loader, defaults)

    def generate(
        self,
        prompt: str,
        *,
        image: Any = None,
        video: Any = None,
        n: int = 1,
        output: str = "frames",
        timeout: float | None = None,
        **fields: Any,
    ) -> JobFuture:
        """Return a future of a list of `n` results, each a `Cosmos3Output`.

        It takes any [request field](request-fields.md), with the same defaults as a call of the pipeline. `image` and
        `video` are frames or a path. `output` is "frames", "latents", or a suffix such as ".mp4" to get that file's
        bytes. `timeout` is in seconds.
        """
        if output not in OUTPUTS:
            raise InputError(f"output is {output!r}. {suggest(output, OUTPUTS)}")
        media = call.take_media(image, video, fields)
        given = self.over_defaults(call.parse_call(fields | {"prompt": prompt}))
        if "num_outputs" in given.fields:
            raise given.error("num_outputs", "belongs to sample files. Use n.")
        request, inputs = call.read_request(self.engine.checkpoint, given, media)
        future = self.engine.submit(MediaJob(request, inputs, n, output, timeout=timeout))
        future.wrap = lambda made: Cosmos3Output.of(made, output if output in SUFFIXES else None)
        return future

    def chat(
        self, messages: str | Sequence[Mapping[str, Any]], *, n: int = 1, timeout: float | None = None, **sampling: Any
    ) -> JobFuture:
        """Ask the reasoner, and return a future of a list of `n` answers, each with its `text`.

        `messages` is one text, or a list of mappings with a `role` and a `content`. A `content` is a text, or a list of
        texts and PIL images. `sampling` takes the fields that say how text is drawn, such as `max_tokens`,
        `temperature` and `json_schema`.
        """
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        turns: list[dict[str, Any]] = [dict(turn) for turn in given]
        for turn in turns:
            parts = turn.get("content")
            if isinstance(parts, list):
                turn["content"] = [
                    Picture([as_viewed(part)]) if isinstance(part, Image.Image) else part for part in parts
                ]
        return self._write(Conversation(turns), sampling, n, timeout)

    def rollout(
        self,
        prompt: str | None = None,
        *,
        image: Any = None,
        seed: int | None = None,
        timeout: float | None = None,
        keep_episodes: bool = False,
        **fields: Any,
    ) -> Rollout:
        """Return a `Rollout`, which keeps a world between calls and makes it a chunk at a time.

        It takes any request field. `timeout` bounds the seconds of each step, waiting included. With `keep_episodes`,
        the rollout keeps what it has stepped through, for `save_episodes`.
        """
        seed = call.random_seed() if seed is None else seed
        given = call.parse_call({**fields, "prompt": prompt, "seed": seed})
        return Rollout(self.engine, self.over_defaults(given), image, timeout, keep_episodes=keep_episodes)

    def stats(self) -> dict[str, int]:
        """Return counts of the requests so far and of the memory that is held, by name."""
        return self.engine.stats()

    def close(self) -> None:
        """Cancel what still runs, and stop."""
        self.engine.close()

    def __deepcopy__(self, _: object) -> Self:
        """Whatever holds a model shares it with its copies. Gymnasium copies a registered task's arguments."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @classmethod
    def _host(cls, placement: Placement, **hosting: Any) -> Callable[[Loader], Engine]:
        """Check where the model is to run before anything is fetched, and return what starts it there."""
        for name in hosting:
            raise TypeError(f"{cls.__name__}.from_pretrained() got an unexpected keyword argument {name!r}")
        placement.require_present()
        lead_or_follow(placement.layout, placement.device)
        return LocalEngine

    def over_defaults(self, given: ConfigSource) -> ConfigSource:
        return stack([self.defaults, given], SOURCE)

    def _write(self, prompt: Any, sampling: dict[str, Any], n: int, timeout: float | None) -> JobFuture:
        policy = self.defaults.fields.get("policy")
        job = TextJob(prompt, parse_sampling(sampling, SOURCE), n, policy and policy.reasoner, timeout=timeout)
        return self.engine.submit(job)


class Cosmos3Engine(Frontend):
    """Runs many requests side by side on one model, with the server's scheduler. Its calls return at once.

    ```python
    with Cosmos3Engine.from_pretrained() as engine:
        futures = [engine.generate(f"A {colour} ball falls.", output=".mp4") for colour in ("red", "blue")]
        clips = [future.result()[0] for future in futures]
    ```
    """
