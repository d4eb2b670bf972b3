"""The row of actions that means "do not move" on a causal checkpoint."""

import math
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.manifest import MANIFEST
from cosmos3.checkpoint.validation import RESTORE, validated
from cosmos3.errors import InputError
from cosmos3.request.documents import read_mapping

NO_ROTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)  # The first two columns of its matrix.
SAME_POSE = (0.0, 0.0, 0.0, *NO_ROTATION)
SMALLEST_RANGE = 1e-8  # Of a column that never changed in training.


class _Field(BaseModel):
    name: str = ""
    offset: NonNegativeInt
    representation: str | None = None


class _Layout(BaseModel):
    fields: list[_Field] = []


class _Raw(BaseModel):
    layout: _Layout = _Layout()


class _Origin(BaseModel):
    artifact_path: Annotated[str, Field(pattern=r"^[\w./-]+\.json$")]


class _Normalizer(BaseModel):
    source: _Origin


class _Unified(BaseModel):
    layout: _Layout
    normalizer: _Normalizer


class _Quantiles(BaseModel):
    q01: list[FiniteFloat]
    q99: list[FiniteFloat]


def idle_row(checkpoint: Checkpoint, embodiment: str) -> list[float]:
    """Zeros, but for poses, in the units that the checkpoint takes."""
    causal, file = checkpoint.profile.causal, checkpoint.source.root / "transformer" / "config.json"
    assert causal is not None
    stored, row = read_mapping(file)[MANIFEST]["conditioning"], [0.0] * causal.embodiments[embodiment].width

    def put(start: int, values: tuple[float, ...]) -> range:
        if start + len(values) > len(row):
            raise InputError(f"{file}: {MANIFEST} has a layout that is wider than its rows of {len(row)}. {RESTORE}")
        row[start : start + len(values)] = values
        return range(start, start + len(values))

    if not causal.is_unified:
        own = {name.lower(): entry for name, entry in stored["embodiments"].items()}[embodiment]
        for field in validated(_Raw, own, file, RESTORE, MANIFEST, "conditioning", embodiment).layout.fields:
            if field.representation == "rot6d_columns":
                put(field.offset, NO_ROTATION)
        return row
    unified = validated(_Unified, stored, file, RESTORE, MANIFEST, "conditioning")
    quantiles = _quantiles(checkpoint, unified.normalizer.source.artifact_path, len(row))
    poses = ["ego_pose"] if embodiment == "camera_pose" else ["ego_pose", "right_wrist_pose", "left_wrist_pose"]
    for field in unified.layout.fields:
        for column in put(field.offset, SAME_POSE) if field.name in poses else ():
            low, high = quantiles.q01[column], quantiles.q99[column]
            scaled = (row[column] - (low + high) / 2) / max((high - low) / 2, SMALLEST_RANGE)
            row[column] = math.asinh(scaled) / math.asinh(1)
    return row


def _quantiles(checkpoint: Checkpoint, name: str, width: int) -> _Quantiles:
    source = checkpoint.source
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InputError(f"{source.root}: {MANIFEST} names statistics outside the checkpoint. {RESTORE}")
    source.fetch([name])
    file = source.root / name
    quantiles = validated(_Quantiles, read_mapping(file).get("global"), file, RESTORE, "global")
    if not len(quantiles.q01) == len(quantiles.q99) == width:
        raise InputError(f"{file}: global.q01 and q99 must have {width} values each. {RESTORE}")
    return quantiles
