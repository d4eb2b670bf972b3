r"""Triton's Python backend needs cosmos3 with the extra `serve`. These commands add a model and call it.

```sh
cosmos3 triton models --model tiny-world --revision fp8 --no-guardrails
tritonserver --model-repository models --http-address 127.0.0.1 --allow-grpc false --allow-metrics false
curl http://127.0.0.1:8000/v2/models/cosmos3/generate \
    -d '{"text_input": "A red ball moves left.", "generation_parameters": "{\"seed\": 1}"}'
```

One model makes both media and text, so that they share the weights, and it takes many requests at once. For an instance
on each GPU, set `kind: KIND_GPU` in `config.pbtxt`. The model is decoupled, so use `/generate`, `/generate_stream` or
gRPC's stream, and not `/infer`. Outside NVIDIA's container, `tests/hosts/check_triton.py` shows the backend folder and
environment that Triton needs.

Triton's OpenAI frontend serves only text. Give it `--backend vllm`, the checkpoint's `text_tokenizer` folder as
`--tokenizer`, and `--lora-separator` to list adapters. Only its request builder has been tested.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic_folder, check_writable
from cosmos3.request.documents import read_mapping, validated

VERSION = "1"
OPTIONS_FILE, LORAS_FILE = "model.json", "multi_lora.json"  # Where Triton's OpenAI frontend looks for adapters.
MODEL_PY = "from cosmos3.integrations.triton.model import TritonPythonModel\n"
# All but `generation_parameters` and the two media outputs are those of Triton's vLLM backend.
INPUTS = {
    "text_input": "STRING",
    "sampling_parameters": "STRING",
    "stream": "BOOL",
    "exclude_input_in_output": "BOOL",
    "return_logprobs": "BOOL",
    "return_num_input_tokens": "BOOL",
    "return_num_output_tokens": "BOOL",
    "generation_parameters": "STRING",
}
OUTPUTS = {
    "text_output": "STRING",
    "finish_reason": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
    "media_output": "STRING",
    "media_info": "STRING",
}


class TritonOptions(BaseModel, frozen=True, extra="forbid"):
    """What `model.json` holds."""

    format_version: Literal[1] = 1
    model: str
    revision: str | None = None
    quantization: str | None = None
    device: str | None = None  # An instance of KIND_GPU or KIND_CPU has its own.
    dtype: str | None = None
    max_memory: str | int | None = None
    compile: bool = False
    guardrails: bool | None = None
    defaults: dict[str, Any] = {}
    enable_lora: bool = False


def write_model(repository: Path, name: str, options: TritonOptions, loras: Mapping[str, Path]) -> Path:
    """The folder is built under another name and renamed, so a server never loads half of it."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"The name {name!r} must consist of letters, digits, '_', '.' and '-'.")
    folder = repository / name
    if os.path.lexists(folder):
        raise InputError(f"{folder}: exists. Remove it, or choose another --name.")
    files = {
        "config.pbtxt": _config(),
        f"{VERSION}/model.py": MODEL_PY,
        f"{VERSION}/{OPTIONS_FILE}": options.model_copy(update={"enable_lora": bool(loras)}).model_dump_json(indent=2),
        f"{VERSION}/{LORAS_FILE}": json.dumps({key: str(path.absolute()) for key, path in loras.items()}, indent=2),
    }
    check_writable(folder, overwrite=False)
    with atomic_folder(folder) as scratch:
        (scratch / VERSION).mkdir()
        for file, text in files.items():
            (scratch / file).write_text(text.rstrip() + "\n", encoding="utf-8")
    return folder


def read_version(folder: Path) -> tuple[TritonOptions, dict[str, Path]]:
    """The options and the adapters of one version of the model."""
    file = folder / OPTIONS_FILE
    options = validated(TritonOptions, read_mapping(file), file, "Correct it, or run `cosmos3 triton` again.")
    loras = read_mapping(folder / LORAS_FILE) if options.enable_lora else {}
    return options, {name: folder / str(path) for name, path in loras.items()}


def _config() -> str:
    def tensors(types: Mapping[str, str], optional: bool) -> str:
        return ",\n".join(
            f'  {{ name: "{name}" data_type: TYPE_{kind} dims: 1{" optional: true" * optional} }}'
            for name, kind in types.items()
        )

    return f"""\
backend: "python"
# The engine forms its own batches, and one instance takes many requests at once.
max_batch_size: 0
instance_group {{ count: 1 kind: KIND_MODEL }}
model_transaction_policy {{ decoupled: true }}
input [
{tensors(INPUTS, optional=True)}
]
output [
{tensors(OUTPUTS, optional=False)}
]
"""
