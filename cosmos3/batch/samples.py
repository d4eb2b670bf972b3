"""From sample files, datasets and dicts to resolved requests, with every fault reported at once."""

import itertools
import os
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from cosmos3.batch.index import INDEX, SUMMARY, Index
from cosmos3.errors import InputError, warn
from cosmos3.media.lerobot import ACTION, MAX_EPISODES, STATS, Dataset, Episode, is_dataset, open_dataset
from cosmos3.request.embodiments import EMBODIMENTS, named_domain
from cosmos3.request.files import Sample, expand, overridden_parts, parse_sample, sample_readers
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import ACTION_MODES, HINTS, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.request.text import REASONER
from cosmos3.request.types import MAX_FRAMES

T = TypeVar("T")
R = TypeVar("R")
SampleInput = str | os.PathLike[str] | Mapping[str, Any] | Sample
# A record's null in these says that the run had none, which a default of this entry point must not undo.
KEPT_UNSET = ("flow_shift", "guidance_interval")
SAYS_WHAT_TO_MAKE = {"mode", REASONER, *HINTS}
STARTS_FROM_A_FRAME = ("image2video", "audio_image2video", "forward_dynamics", "policy")


@dataclass(frozen=True)
class Overrides:
    config: ConfigSource  # Weaker than a sample.
    flags: ConfigSource  # Stronger.
    config_file: Path | None = None

    def around(self, sample: ConfigSource) -> ConfigSource:
        return stack([self.config, sample, self.flags], sample.source)

    @property
    def fields(self) -> dict[str, Any]:
        return self.around(ConfigSource("the flags")).fields


class Faults:
    """Collects `InputError`s, and at the end of its `with` block raises one that lists all that are left."""

    def __init__(self) -> None:
        self.messages: list[str] = []  # One for each item that failed.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.messages and (error is None or isinstance(error, InputError)):
            lines = "\n".join([*self.messages, str(error or "")]).splitlines()
            raise InputError("\n".join(dict.fromkeys(lines))) from None

    def each(self, items: Iterable[T], check: Callable[[T], R]) -> list[R]:
        """The results of the items that pass `check`."""
        results = []
        for item in items:
            try:
                results.append(check(item))
            except InputError as error:
                self.messages.append(str(error))
        return results

    def flat(self, items: Iterable[T], check: Callable[[T], Iterable[R]]) -> list[R]:
        return [result for results in self.each(items, check) for result in results]


def for_each(items: Iterable[T], check: Callable[[T], R]) -> list[R]:
    """Apply `check` to every item, and raise one error that lists all that failed."""
    with Faults() as faults:
        return faults.each(items, check)


def load_samples(patterns: Iterable[str], faults: Faults | None = None) -> list[Sample]:
    """With `faults`, bad samples are left out and reported there."""
    with nullcontext(faults) if faults else Faults() as found:
        files = dict.fromkeys(found.flat(patterns, expand))  # Patterns may overlap.
        return found.each(found.flat(files, sample_readers), lambda read: read())


def read_samples(
    inputs: Sequence[SampleInput],
    overrides: Overrides,
    faults: Faults,
    camera: str | None,
    episodes: Iterable[int] | None,
) -> list[Sample]:
    """The episodes of its datasets, the clips of its output folders, the samples of its files, and then its own."""
    paths = [os.fspath(each) for each in inputs if isinstance(each, str | os.PathLike)]
    datasets = list(dict.fromkeys(filter(is_dataset, map(Path, paths))))
    if not datasets and (episodes is not None or camera):
        raise InputError("--episodes and --camera choose from a LeRobot dataset. Give its folder with -i.")
    numbers = None if episodes is None else list(itertools.islice(episodes, MAX_EPISODES + 1))
    readers = faults.flat(datasets, lambda root: _episode_readers(root, overrides.fields, camera, numbers))
    samples = faults.each(readers, lambda read: read())
    folders = [path for path in dict.fromkeys(map(Path, paths)) if path not in datasets and _is_output_folder(path)]
    samples += faults.flat(folders, lambda folder: _clip_samples(folder, overrides.fields))
    samples += load_samples([path for path in paths if Path(path) not in (*datasets, *folders)], faults)
    held = [(index, each) for index, each in enumerate(inputs) if not isinstance(each, str | os.PathLike)]
    return samples + faults.each(held, lambda pair: _held_sample(*pair))


def resolve_samples(samples: Sequence[Sample], overrides: Overrides, model: ModelProfile) -> list[Request]:
    with Faults() as faults:
        return faults.flat(samples, Resolver(overrides, model))


class Resolver:
    """Gives the requests of one sample after another, and refuses a name that is already taken."""

    def __init__(self, overrides: Overrides, model: ModelProfile, dry_run: bool = False) -> None:
        self.overrides, self.model, self.dry_run = overrides, model, dry_run
        self._named: dict[str, str] = {}
        self._overridden: set[str] = set()  # Parts of a plan. The first sample to override each speaks for all.

    def __call__(self, sample: Sample) -> list[Request]:
        from cosmos3.pipelines.resolve import resolve  # It imports torch, which a faulty file need not wait for.

        source = sample.config.source
        given = self.overrides.around(sample.config)
        for part, warning in overridden_parts(self.overrides.config, sample.config, self.overrides.flags).items():
            if part not in self._overridden:
                self._overridden.add(part)
                warn(warning)
        # Systems spell an accented letter in two ways, and a name must mean one folder and one seed on all.
        name = unicodedata.normalize("NFC", given.fields.get("name", sample.default_name)).strip()
        count = given.fields.get("num_outputs", 1)
        names = [f"{name}/{index}" for index in range(count)] if count > 1 else [name]
        for taken in names:
            key = taken.casefold()  # Some file systems ignore case.
            if key in self._named:
                raise InputError(f"{source}: name {taken!r} is also used by {self._named[key]}. Rename one.")
            self._named[key] = source
        # An unset seed follows from the sample alone, so that a batch can be resumed, split or moved.
        text = f"{name}\n{given.fields.get('prompt', '')}".encode(errors="replace")
        seed = given.fields.get("seed", zlib.crc32(text) >> 1)
        unset = {key: None for key in KEPT_UNSET if key in sample.unset and key not in given.fields}
        if not self.dry_run:
            given.download_pictures()
        requests = []
        for index, own_name in enumerate(names):
            own = parse_source({"name": own_name, "seed": seed + index}, given.sources.get("seed", source))
            request = resolve(stack([given, own], source), "files", self.model)
            requests.append(request.with_fields(**unset))
        return requests


def _held_sample(index: int, sample: Any) -> Sample:
    return sample if isinstance(sample, Sample) else parse_sample(sample, f"samples[{index}]", f"sample_{index}")


def _is_output_folder(path: Path) -> bool:
    return os.path.isdir(path) and ((path / INDEX).exists() or any(path.glob(f"*/{SUMMARY}")))  # noqa: PTH112


def _clip_samples(folder: Path, asked: dict[str, Any]) -> list[Sample]:
    """Each kept clip is the video of a new sample, with its name, prompt and labels."""
    if not asked.keys() & SAYS_WHAT_TO_MAKE:
        raise InputError(f"{folder}: say what to make of its clips. Add --set mode=inverse_dynamics to label them.")
    samples = []
    for clip in Index(folder).kept_videos():
        labels = {label: value for label, value in clip.labels.items() if label != "prompt_before_upsampling"}
        fields = {"prompt": clip.own_prompt, "vision_path": clip.path, "extra": labels}
        samples.append(Sample(parse_source(fields, str(clip.path.parent)), clip.name))
    return samples


def _episode_readers(
    root: Path, asked: dict[str, Any], camera: str | None, numbers: list[int] | None
) -> list[Callable[[], Sample]]:
    """A function for each episode, so that a damaged one does not hide the next."""
    dataset = open_dataset(root)
    if not asked.keys() & SAYS_WHAT_TO_MAKE:
        raise InputError(
            f"{root}: say what to make of its episodes. Add --set mode=inverse_dynamics to label them, or a mode that "
            "generates, such as forward_dynamics, policy or image2video."
        )
    if asked.get("mode") == "forward_dynamics" and ACTION not in dataset.info.features:
        raise InputError(f"{root}: has no {ACTION} for forward_dynamics to follow. Label it by inverse_dynamics first.")
    key = dataset.camera(camera, "--camera")
    episodes = [
        Episode(dataset, number, key) for number in sorted(set(dataset.episodes if numbers is None else numbers))
    ]
    shared = {name: value for name, value in _dataset_fields(dataset, asked).items() if name not in asked}
    return [partial(_episode_sample, episode, asked.get("mode"), shared) for episode in episodes]


def _dataset_fields(dataset: Dataset, asked: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    mode = asked.get("mode")
    if mode in STARTS_FROM_A_FRAME:  # The other modes play the video, and take its rate.
        fields["fps"] = dataset.info.fps
    if mode == "forward_dynamics" and not asked.keys() & {"num_chunks", "num_frames"}:
        fields["max_frames"] = MAX_FRAMES  # It follows all the rows.
    known = EMBODIMENTS.get(named_domain(asked) or "")
    in_joints = known is not None and known.joint_width is not None and asked.get("raw_action_dim") == known.joint_width
    is_normalised = known is not None and known.scaling == "quantile" and not in_joints
    has_statistics = ACTION in dataset.info.features
    if mode in ACTION_MODES and ("action_normalization" in asked or (is_normalised and has_statistics)):
        fields["action_stats_path"] = dataset.root / STATS
    return fields


def _episode_sample(episode: Episode, mode: str | None, shared: dict[str, Any]) -> Sample:
    """It names the episode by its path, so it runs and replays as any other."""
    root = episode.dataset.root
    fields = shared | {"prompt": episode.prompt(), "vision_path": str(episode)}
    if mode == "forward_dynamics":
        fields["action_path"] = str(Episode(episode.dataset, episode.number))
    name = f"{root.resolve().name}_{episode.number:06d}"
    return Sample(parse_source(fields, f"{root}, episode {episode.number}"), name)
