"""The page at `/`, and what it needs to know of the model and of a job."""

from typing import Any

from cosmos3.checkpoint.source import BUILT_IN_FOLDER
from cosmos3.errors import collect_warnings
from cosmos3.request.resolve import resolve
from cosmos3.request.schema import Request
from cosmos3.serve.service import Service

SCHEDULE_FIELDS = ("first_steps", "last_steps", "reasoner")


def settings_of(request: Request) -> dict[str, Any]:
    """Dense weights have no schedule, and a tuned policy has no first and last steps."""
    schedule = request.policy and {name: getattr(request.policy, name, None) for name in SCHEDULE_FIELDS}
    return {
        "size": f"{request.width}x{request.height}",
        "num_inference_steps": request.num_inference_steps,
        "pass_budget": request.pass_budget,
        **({"cosmos3_mixed_precision": schedule} if schedule else {}),
    }


def about_model(service: Service) -> dict[str, Any]:
    """Whether it is tiny-world, under any name, and the settings of a video that is given none."""
    with collect_warnings([]):  # The server gave them when it started.
        request = resolve(service.settings.defaults, "http", service.checkpoint.profile)
    return {"built_in": service.checkpoint.source.root.parent == BUILT_IN_FOLDER, **settings_of(request)}
