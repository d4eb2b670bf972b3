"""Inference for NVIDIA's Cosmos3 world models. The names in `cosmos3.__all__` are public, and the rest is internal.

Three classes run a model:

| Class | Runs requests | Suits |
|---|---|---|
| `Cosmos3Pipeline` | at once, on the thread that calls it | scripts, and code written for diffusers |
| `Cosmos3Engine` | side by side, on one device | many small requests, or many threads |
| `Cosmos3Replicas` | on several devices, over Ray | large jobs, and trainers |

All three have the methods of `Frontend`. Only the pipeline can also be called, as in diffusers.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cosmos3.api.engine import Cosmos3Engine, Cosmos3Output
    from cosmos3.api.environment import Cosmos3Env, Cosmos3VectorEnv
    from cosmos3.api.episodes import save_episodes
    from cosmos3.api.pipeline import Cosmos3Pipeline
    from cosmos3.batch.api import generate_batch
    from cosmos3.errors import Cosmos3Warning, GenerationError, InputError
    from cosmos3.integrations.replicas import Cosmos3Replicas
    from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
    from cosmos3.tools.evaluate import evaluate
    from cosmos3.tools.review import Cosmos3Review

__all__ = [
    "Cosmos3Engine",
    "Cosmos3Env",
    "Cosmos3MixedPrecisionConfig",
    "Cosmos3Output",
    "Cosmos3Pipeline",
    "Cosmos3Replicas",
    "Cosmos3Review",
    "Cosmos3VectorEnv",
    "Cosmos3Warning",
    "GenerationError",
    "InputError",
    "evaluate",
    "generate_batch",
    "save_episodes",
]

# Imported on first use, so that `--help` is instant and `quant` and `model` work without diffusers.
_HOMES = {
    "Cosmos3Engine": "cosmos3.api.engine",
    "Cosmos3Env": "cosmos3.api.environment",
    "Cosmos3MixedPrecisionConfig": "cosmos3.quant.policy",
    "Cosmos3Output": "cosmos3.api.engine",
    "Cosmos3Pipeline": "cosmos3.api.pipeline",
    "Cosmos3Replicas": "cosmos3.integrations.replicas",
    "Cosmos3Review": "cosmos3.tools.review",
    "Cosmos3VectorEnv": "cosmos3.api.environment",
    "Cosmos3Warning": "cosmos3.errors",
    "GenerationError": "cosmos3.errors",
    "InputError": "cosmos3.errors",
    "evaluate": "cosmos3.tools.evaluate",
    "generate_batch": "cosmos3.batch.api",
    "save_episodes": "cosmos3.api.episodes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cosmos3' has no attribute {name!r}")
    if _HOMES[name] == "cosmos3.api.environment" and find_spec("gymnasium") is None:
        return _WithoutGymnasium  # Raising here would break `from cosmos3 import *`.
    return getattr(import_module(_HOMES[name]), name)


class _WithoutGymnasium:
    def __new__(cls, *_: Any, **__: Any) -> Any:
        from cosmos3.errors import InputError

        raise InputError("The environment needs Gymnasium. Install the extra: pip install 'cosmos3[gym]'.")
