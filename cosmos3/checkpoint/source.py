"""Where a checkpoint's files come from: a folder, the built-in model, or the Hugging Face Hub."""

import functools
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError, warn

BUILT_IN = "tiny-world"
BUILT_IN_FOLDER = Path(__file__).parents[1] / "tiny_world"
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
FINGERPRINT_SAMPLES = 256


@dataclass(frozen=True)
class Source:
    name: str  # As it would be given again: a Hub name, the built-in model's, or an absolute path.
    revision: str | None
    root: Path
    hub_options: dict[str, Any] | None = field(default=None, repr=False)  # None for a folder. May hold a token.

    def fetch(self, patterns: Sequence[str]) -> None:
        """Make sure that these files are under `root`, if the Hub has them."""
        if self.hub_options is not None:
            _download(self.name, self.root.name, patterns, self.hub_options)

    @functools.cached_property
    def commit(self) -> str:
        """The Hub's commit. A folder has none, so a digest of its configs and of samples of its weights stands in."""
        if self.root.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", self.root.name):
            return self.root.name
        digest = hashlib.sha256()
        for pattern in (*CONFIG_FILES, "transformer/*.safetensors", "vae/*.safetensors"):
            for path in sorted(filter(Path.is_file, self.root.glob(pattern))):
                with path.open("rb") as file:
                    size = path.stat().st_size
                    for offset in range(0, size, max(size // FINGERPRINT_SAMPLES, 2**16)):
                        file.seek(offset)
                        digest.update(file.read(2**16))
        return f"local-{digest.hexdigest()[:40]}"


def locate(model: str | os.PathLike[str] | None, revision: str | None = None, **hub_options: Any) -> Source:
    """Find a checkpoint, downloading no more than its configs. None is the built-in model in FP8."""
    if model is None:
        model, revision = BUILT_IN, revision or "fp8"
    name = os.fspath(model)
    if name == BUILT_IN and not (Path(name) / "model_index.json").exists():
        if revision not in (None, "main", "fp8"):
            raise InputError(f"{BUILT_IN} has no revision {revision!r}. Use 'fp8', or none for the dense model.")
        return Source(name, revision, BUILT_IN_FOLDER / ("fp8" if revision == "fp8" else "dense"))
    folder = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  (pathlib's raises for an unknown user)
    if folder.is_dir():
        if revision is not None:
            warn(f"revision {revision!r} has no effect, as {name} is a folder.")
        return Source(str(folder), None, folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"{name}: no such folder. Give a checkpoint's folder, a Hub name or {BUILT_IN!r}.")
    return Source(name, revision, _download(name, revision, CONFIG_FILES, hub_options), hub_options)


def _download(name: str, revision: str | None, patterns: Sequence[str], options: dict[str, Any]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), **options))
    except errors.GatedRepoError:
        problem = "is gated. Accept its licence on the Hub, then log in with `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a Hub repository that you can see. Check the name"
    except OSError as error:
        problem = f"is not in the local cache, and cannot be downloaded ({str(error).splitlines()[0]})"
    raise InputError(f"{name} {problem}.{_other_fp8_name(name, revision)}")


def _other_fp8_name(name: str, revision: str | None) -> str:
    if name.upper().endswith("-FP8"):
        return f" NVIDIA also publishes FP8 weights as revision 'fp8' of {name[:-4]}."
    return f" NVIDIA also publishes FP8 weights as {name}-FP8." if revision == "fp8" else ""
