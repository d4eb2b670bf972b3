"""Stochastic steps for reinforcement learning. What would make their log-probabilities wrong is refused."""

from cosmos3.errors import warn
from cosmos3.request.hints import HINTS
from cosmos3.request.rules.pending import PendingRequest
from cosmos3.request.rules.transfer import CHUNK
from cosmos3.request.schema import ACTION_MODES, NO_SPEEDUPS, SKIP_FIELDS, Request

DEFAULTS = {name: field.default for name, field in Request.model_fields.items() if name.startswith("rollout_")}


def resolve_stochastic(pending: PendingRequest) -> None:
    fields = pending.fields
    if not fields.get("rollout"):
        pending.drop(DEFAULTS, "without rollout")
        return
    _refuse_other_paths(pending)
    own, steps = DEFAULTS | fields, fields["num_inference_steps"]
    for name, last in (("rollout_sde_step_indices", steps - 1), ("rollout_return_step_indices", steps)):
        if (highest := max(own[name] or (0,))) > last:
            raise pending.error(name, f"holds {highest}, but with {steps} steps it goes from 0 to {last}. Lower it.")
    kind, level, chosen = own["rollout_sde_type"], own["rollout_noise_level"], own["rollout_sde_step_indices"]
    if kind == "ode":
        pending.drop(["rollout_noise_level", "rollout_sde_step_indices"], "when rollout_sde_type is 'ode'")
    elif kind == "cps" and level > 1:
        raise pending.error("rollout_noise_level", f"is {level:g}, but under 'cps' 1 replaces all the noise. Lower it.")
    elif not own["rollout_log_prob_no_const"]:
        fix = "or set rollout_log_prob_no_const"
        if level == 0:
            raise pending.error("rollout_noise_level", f"is 0, so no step has a density. Raise it, {fix}.")
        if kind == "cps" and (chosen is None or steps - 1 in chosen):
            problem = "is 'cps', whose last step draws no noise and so has no density"
            raise pending.error("rollout_sde_type", f"{problem}. Leave it out of rollout_sde_step_indices, {fix}.")
    if pending.entry_point != "python":
        warn(f"{pending.config.sources['rollout']}: rollout returns its log-probabilities and latents only in Python.")
        fields["rollout_return_step_indices"] = ()


def _refuse_other_paths(pending: PendingRequest) -> None:
    """A trajectory is one run of steps over one video, each with the model's own velocity."""
    fields = pending.fields
    for name in SKIP_FIELDS:
        if fields.get(name, off := NO_SPEEDUPS[name]) != off:
            raise pending.error(
                name, f"cannot go with rollout, as a skipped step is not the model's. Set it to {off:g}."
            )
    if pending.model.fixed_sigmas:
        raise pending.error("rollout", f"is set, but {pending.model.name} is distilled for its own sampler. Remove it.")
    others = {
        pending.mode: pending.mode in ACTION_MODES,
        "transfer": bool(fields.keys() & set(HINTS)),
        "sound": fields.get("enable_sound"),
        "several chunks": fields.get(CHUNK, fields["num_frames"]) < fields["num_frames"],
    }
    if other := next(filter(others.get, others), None):
        raise pending.error("rollout", f"covers images and silent videos, not {other}. Remove one of the two.")
