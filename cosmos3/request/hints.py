"""Transfer's hints: each names a control video, or says how to compute one."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from cosmos3.request.types import Number, Text, spelled

HINTS = ("edge", "blur", "depth", "seg", "wsm")  # In the order in which the model reads them.
COMPUTABLE_HINTS = ("edge", "blur")
Strength = Literal["very_low", "low", "medium", "high", "very_high"]


class Hint(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    control_path: Text | None = None
    weight: Annotated[Number, Field(ge=0, validation_alias=AliasChoices("weight", "control_weight"))] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        """`true` stands for an empty hint, and a text for its `control_path`."""
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return {} if value is True else {"control_path": value} if isinstance(value, str) else value


class EdgeHint(Hint):
    preset_edge_threshold: Annotated[Strength, spelled()] = "medium"


class BlurHint(Hint):
    preset_blur_strength: Annotated[Strength | Literal["none"], spelled()] = "medium"
