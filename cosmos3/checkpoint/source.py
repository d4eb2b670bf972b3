"""Where a checkpoint's files come from (a folder, a built-in model, or the Hugging Face Hub), and their digests."""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.media.atomic import write_text
from cosmos3.request.documents import as_mapping, read_mapping
from cosmos3.request.locations import digest, version_of

BUILT_IN = "tiny-world"
BUILT_IN_FOLDER = Path(__file__).parents[1] / "tiny_world"
BUILT_IN_REVISIONS = {
    BUILT_IN: {"main": BUILT_IN_FOLDER / "dense", "fp8": BUILT_IN_FOLDER / "fp8"},
    "tiny-sim": {"main": BUILT_IN_FOLDER.with_name("tiny_sim")},
}
DEFAULTS_FILE = "cosmos3_defaults.json"
NEGATIVE_PROMPT_FILE = "assets/negative_prompt.json"
CONFIG_FILES = (
    "model_index.json",
    "modular_model_index.json",
    "checkpoint.json",
    DEFAULTS_FILE,
    NEGATIVE_PROMPT_FILE,
    *(f"{part}/*.json" for part in ("transformer", "vae", "sound_tokenizer", "scheduler")),
)
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
EXPORT_WEIGHTS = "model.safetensors"
# By the config of the text model that a training export was built on.
BASE_MODELS = {
    "Qwen3-VL-8B-Instruct.json": "nvidia/Cosmos3-Nano",
    "Qwen3-VL-32B-Instruct.json": "nvidia/Cosmos3-Super",
    "Nemotron-2B-Dense-VL.json": "nvidia/Cosmos3-Edge",
}
ADAPTER_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
# NVIDIA's repositories keep the framework's own copy of the transformer beside diffusers'.
OTHER_WEIGHTS = re.compile(r"(?!cosmos_framework_|\.).*\.(safetensors|bin|pt|pth|ckpt|gguf)")
# With the config files, all that a result can depend on. Outputs and notes may lie in a checkpoint's folder too.
WEIGHT_FOLDERS = ("transformer", "vae", "sound_tokenizer", "smoothing")
TOKENIZER_FILES = tuple(f"text_tokenizer/*.{suffix}" for suffix in ("json", "jinja", "txt"))
VISION_FILES = ("config.json", "*preprocessor_config.json", "vision_encoder/*.json", "vision_encoder/*.safetensors")
# diffusers fetches these too. A cache that lacks only others, as one that it filled does, serves offline.
ESSENTIAL = re.compile(
    r"model_index\.json|(transformer|vae)/(config\.json|.*\.safetensors(\.index\.json)?)|(scheduler|text_tokenizer)/.*"
)
FINGERPRINT_SAMPLES = 256
SETTLED_SECONDS = 2  # File systems round their dates, so a file this young may change again and keep its date.
LARGE_BYTES = 2**24  # The digest of a smaller file is not worth storing.
READERS = 8
RESTORE = "Restore the file from the published checkpoint."


@dataclass(frozen=True)
class Source:
    """A record's `run.checkpoint_digest` identifies its checkpoint, and a batch skips only results that match it.

    For the Hub it is the commit, so copy a checkpoint out of the Hub's cache before you edit it. For a folder it is a
    SHA-256 over every file that a result can depend on: weights, configs, the tokenizer and its chat template, the
    defaults, and a causal model's statistics. Notes, outputs and stray weights do not count.

    - The first run on a folder reads all of its weights. Their digests are kept in `$XDG_CACHE_HOME/cosmos3/digests`,
      by default under `~/.cache`, and a file is read again only after something has touched it.
    - If a file's content changes while the model is loaded, that run and all later ones fail. Load it again.
    - Results of `tiny-world` and `tiny-sim` stay finished when a release retrains them.
    - Older records have only `run.commit`, and are matched by it. For a folder it covers the configs and 16 MiB of each
      weights file.
    """

    name: str  # As it would be given again: a Hub name, a built-in model's, or an absolute path.
    revision: str | None
    root: Path
    hub_options: dict[str, Any] | None = field(default=None, repr=False)  # None for a folder. May hold a token.
    base: "Source | None" = None  # Only a training export has one.

    @property
    def parts(self) -> "Source":
        """Where the codecs, the tokenizer and the pipeline's configs lie."""
        return self.base or self

    def on_disk(self) -> "Source":
        """Without the Hub's options, and with its files looked at anew."""
        return replace(self, hub_options=None, base=self.base and self.base.on_disk())

    def fetch(self, patterns: Sequence[str]) -> None:
        """Call it before reading these files. Afterwards they are under `root`, if the Hub has them."""
        if self.hub_options is not None:
            _download(self.name, self.root.name, patterns, self.hub_options)
        self._watched.require_unchanged(also=self._files())

    def unused_weights(self, folder: str) -> list[str]:
        """The names of the weights files in a component's folder that are not read."""
        paths = [*(self.root / folder).glob("*")]
        if self.hub_options is not None:
            from huggingface_hub import get_cached_repo_tree

            tree = get_cached_repo_tree(self.name, revision=self.root.name, cache_dir=self.hub_options.get("cache_dir"))
            paths = [Path(file.path) for file in tree if Path(file.path).parent == Path(folder)]
        used, _ = weight_files(self.root / folder)
        return sorted(path.name for path in paths if OTHER_WEIGHTS.fullmatch(path.name) and path.name not in used)

    def require_unchanged(self, only_mapped: bool = False) -> None:
        """The first call notes how the files are. With `only_mapped`, it is cheap enough for every pass."""
        self._watched.require_unchanged(only_mapped=only_mapped)
        if self.base:
            self.base.require_unchanged(only_mapped)

    def stop_watching(self, files: Iterable[Path]) -> None:
        """For files that will never be read again. The digest stays that of what they held."""
        self._watched.digests()
        self._watched.ignored.update(files)

    def __getstate__(self) -> dict[str, Any]:
        known = {"commit": self.commit, "digest": self.digest}  # Another machine could not work them out.
        return vars(self) | known

    @property
    def facts(self) -> dict[str, Any]:
        """What a record's `run` says of it."""
        facts = {"model": self.name, "revision": self.revision, "commit": self.commit, "checkpoint_digest": self.digest}
        return facts | ({"base_model": self.base.name, "base_commit": self.base.commit} if self.base else {})

    @property
    def is_snapshot(self) -> bool:
        """Whether it lies in the Hub's cache, where files are added as they are needed, and never change."""
        return self.root.parent.name == "snapshots" and bool(re.fullmatch(r"[0-9a-f]{40}", self.root.name))

    @functools.cached_property
    def digest(self) -> str:
        """Changes with any file that a result can depend on. For the Hub, the commit says as much."""
        if self.is_snapshot:
            return self.commit if self.base is None else f"{self.commit}+{self.base.digest}"
        files = sorted((path.relative_to(self.root).as_posix(), own) for path, own in self._watched.digests().items())
        if self.base:
            files.append(("base_model", self.base.digest))
        return hashlib.sha256(json.dumps(files).encode()).hexdigest()

    @functools.cached_property
    def commit(self) -> str:
        """The Hub's commit. For a folder, the hash of samples of its files by which older records know it."""
        if self.is_snapshot:
            return self.root.name
        samples = hashlib.sha256()
        weights = ["model*.safetensors"] if self.base else ["transformer/*.safetensors", "vae/*.safetensors"]
        for pattern in (*CONFIG_FILES, *weights):
            for path in sorted(filter(Path.is_file, self.root.glob(pattern))):
                with path.open("rb") as file:
                    size = path.stat().st_size
                    for offset in range(0, size, max(size // FINGERPRINT_SAMPLES, 2**16)):
                        file.seek(offset)
                        samples.update(file.read(2**16))
        return f"local-{samples.hexdigest()[:40]}"

    @functools.cached_property
    def _watched(self) -> "WatchedFiles":
        return WatchedFiles(self._files())

    def _files(self) -> Iterator[Path]:
        if self.is_snapshot:
            return
        patterns = [*CONFIG_FILES, *TOKENIZER_FILES, *VISION_FILES]
        if (config := self.root / "transformer" / "config.json").is_file():  # A causal model's names its statistics.
            patterns += re.findall(r'"((?:\w[\w.-]*/)*\w[\w.-]*\.json)"', json.dumps(read_mapping(config)))
        paths = [path for pattern in patterns for path in self.root.glob(pattern)]
        for folder in WEIGHT_FOLDERS:
            names, _ = weight_files(self.root / folder)
            paths += [self.root / folder / name for name in names]
        if self.base:
            paths += [self.root / name for name in weight_files(self.root, EXPORT_WEIGHTS)[0]]
        yield from filter(Path.is_file, paths)


class WatchedFiles:
    """Files as they were when a checkpoint was opened. Weights are mapped and read late, so they must stay so."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions = {path: version_of(path) for path in paths}
        self._mapped = {path for path in self._versions if path.suffix == ".safetensors"}
        self._digests: dict[Path, str] = {}
        self.ignored: set[Path] = set()
        self._changed: Path | None = None  # It is never forgiven, as caches may hold what was read meanwhile.

    def digests(self) -> dict[Path, str]:
        if not self._digests:
            with ThreadPoolExecutor(READERS) as readers:
                hashed = readers.map(cached_digest, self._versions)
                shown = tqdm(hashed, "hashing", len(self._versions), leave=False, unit="file", disable=None, delay=1)
                found = dict(zip(self._versions, shown, strict=True))
            self.require_unchanged()
            self._digests = found
        return self._digests

    def require_unchanged(self, also: Iterable[Path] = (), only_mapped: bool = False) -> None:
        """Any of `also` that was not there at first is a change too."""
        watched = self._mapped if only_mapped else self._versions
        paths = {*watched, *also} - self.ignored
        self._changed = self._changed or next((path for path in paths if not self._is_same(path)), None)
        if self._changed:
            raise GenerationError(f"{self._changed}: has changed since the checkpoint was opened. Load it again.")

    def _is_same(self, path: Path) -> bool:
        version = version_of(path)
        if version is None:
            return False
        if version != self._versions.get(path):  # As it also is after `chmod`, and on another machine.
            if path not in self._digests or cached_digest(path) != self._digests[path]:
                return False
            self._versions[path] = version
        return True


def cached_digest(path: Path) -> str:
    """A large file is read only once, in all processes."""
    try:
        status = path.stat()
        if abs(time.time() - status.st_ctime) < SETTLED_SECONDS:
            return digest(path)
        return _settled_digest(path.resolve(), str(version_of(path)), status.st_size >= LARGE_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot be opened ({error.strerror}). Check its mode and `ulimit -n`.") from None


@functools.lru_cache(4096)
def _settled_digest(path: Path, version: str, is_large: bool) -> str:
    if not is_large:
        return digest(path)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cosmos3", "digests")  # noqa: PTH111
    entry = cache / hashlib.sha256(os.fsencode(path)).hexdigest()
    with suppress(OSError, ValueError, KeyError):
        return str(json.loads(entry.read_text())[version])
    found = digest(path)
    try:
        write_text(entry, json.dumps({version: found}))
    except OSError as error:
        warn(f"{cache}: cannot be written ({error.strerror}), so every run hashes the weights. Set XDG_CACHE_HOME.")
    return found


def has_same_weights(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """For the `run` of two records, of which the first may be older than the digest."""
    key = "checkpoint_digest" if "checkpoint_digest" in then else "commit"
    return then.get(key) == now.get(key)


def is_same_built_in(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Another release may have trained it further."""
    before, after = ((run.get("model"), run.get("revision") or "main") for run in (then, now))
    return before == after and now["model"] in BUILT_IN_REVISIONS


def weight_files(folder: Path, single: str = WEIGHTS_FILE) -> tuple[list[str], dict[str, str]]:
    """The names of a component's files, and of each tensor's if it has an index. Real repositories hold stray ones."""
    index = folder / f"{single}.index.json"
    listed = as_mapping(read_mapping(index).get("weight_map"), f"{index}: weight_map") if index.exists() else {}
    names = sorted(set(map(str, listed.values()))) or [single]
    if strays := [name for name in names if Path(name).name != name]:
        raise InputError(f"{index}: weight_map names {strays[0]!r}, outside its folder. Restore the index.")
    return names, listed


def locate(model: str | os.PathLike[str] | None, revision: str | None = None, **hub_options: Any) -> Source:
    """Find a checkpoint, downloading no more than its configs. None is tiny-world in FP8."""
    if model is None:
        model, revision = BUILT_IN, revision or "fp8"
    source = _find(os.fspath(model), revision, hub_options)
    if (source.root / "model_index.json").exists():
        return source
    source.fetch(["config.json", f"{EXPORT_WEIGHTS}.index.json"])
    file = source.root / "config.json"
    config = read_mapping(file) if file.exists() else {}
    if config.get("model_type") != "cosmos3_omni" or not isinstance(config.get("model"), dict):
        return source
    return replace(source, base=_base_of(source, json.dumps(config["model"]), hub_options))


def _base_of(export: Source, training: str, hub_options: dict[str, Any]) -> Source:
    file = export.root / DEFAULTS_FILE
    stored = read_mapping(file) if file.exists() else {}
    name = stored.get("base_model") or next((base for known, base in BASE_MODELS.items() if known in training), None)
    fix = f'Name it in {file}, as {{"base_model": "a Hub name or a folder"}}.'
    if not isinstance(name, str):
        raise InputError(f"{export.name}: is a training export, but its base model is unknown. {fix}")
    beside = export.root / name
    try:
        return _find(str(beside.resolve()) if beside.is_dir() else name, stored.get("base_revision"), hub_options)
    except InputError as error:
        raise InputError(f"{export.name}: is a training export, and needs its base model. {error} {fix}") from None


def _find(name: str, revision: str | None, hub_options: dict[str, Any]) -> Source:
    if (revisions := BUILT_IN_REVISIONS.get(name)) and not (Path(name) / "model_index.json").exists():
        if revision not in (None, *revisions):
            fix = "Use 'fp8', or none for the dense model" if "fp8" in revisions else "Give none"
            raise InputError(f"{name} has no revision {revision!r}. {fix}.")
        return Source(name, revision, revisions[revision or "main"])
    folder = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  (pathlib's raises for an unknown user)
    if folder.is_dir():
        if revision is not None:
            warn(f"revision {revision!r} has no effect, as {name} is a folder.")
        return Source(str(folder), None, folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        built_in = " or ".join(map(repr, BUILT_IN_REVISIONS))
        raise InputError(f"{name}: no such folder. Give a checkpoint's folder, a Hub name, {built_in}.")
    return Source(name, revision, _download(name, revision, CONFIG_FILES, hub_options), hub_options)


def _download(name: str, revision: str | None, patterns: Sequence[str], options: dict[str, Any]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), **options))
    except errors.IncompleteSnapshotError as error:
        return _partly_cached(name, Path(error.snapshot_path), patterns, options.get("cache_dir"))
    except errors.GatedRepoError:
        problem = "is gated. Accept its licence on the Hub, then log in with `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a Hub repository that you can see. Check the name"
    except OSError as error:
        problem = f"is not in the local cache, and cannot be downloaded ({_first_line(error)})"
    except (errors.HTTPError, ValueError, ImportError) as error:  # The last two are httpx's for a proxy's scheme.
        raise InputError(
            f"{name} cannot be downloaded ({type(error).__name__}: {_first_line(error)}). Check the connection and "
            "HTTPS_PROXY, or raise HF_HUB_DOWNLOAD_TIMEOUT. With HF_HUB_OFFLINE=1, a copy in the local cache is used."
        ) from None
    raise InputError(f"{name} {problem}.{_other_fp8_name(name, revision)}")


def _partly_cached(name: str, root: Path, patterns: Sequence[str], cache_dir: str | Path | None) -> Path:
    from huggingface_hub import get_cached_repo_tree

    listed = (file.path for file in get_cached_repo_tree(name, revision=root.name, cache_dir=cache_dir))
    absent = sorted(path for path in listed if any(fnmatch(path, p) for p in patterns) and not (root / path).exists())
    lacks = f"{name}: the Hub is out of reach or turned off, and the local cache lacks"
    if needed := list(filter(ESSENTIAL.fullmatch, absent)):
        raise InputError(f"{lacks} {', '.join(needed)}. Run once with access to the Hub.")
    warn(f"{lacks} {', '.join(absent)}. Defaults and parts stored there are not used. Run once with access to the Hub.")
    return root


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _other_fp8_name(name: str, revision: str | None) -> str:
    if name.upper().endswith("-FP8"):
        return f" NVIDIA also publishes FP8 weights as revision 'fp8' of {name[:-4]}."
    return f" NVIDIA also publishes FP8 weights as {name}-FP8." if revision == "fp8" else ""
