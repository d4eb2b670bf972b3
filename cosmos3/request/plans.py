"""A plan is a config file that sets a speed-up or a tuned policy. Its parts were measured together."""

from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.schema import SPEEDUP_FIELDS
from cosmos3.request.sources import ConfigSource

# They decide how far a speed-up moves a clip, so a plan carries those that it was tuned with.
SAMPLER_FIELDS = ("guidance_scale", "guidance_interval", "normalize_cfg", "sigma_grid", "flow_shift", "scheduler")
PLAN_FIELDS = ("num_inference_steps", *SAMPLER_FIELDS, *SPEEDUP_FIELDS, "policy")


def overridden_parts(config: ConfigSource, sample: ConfigSource, flags: ConfigSource) -> dict[str, str]:
    """If `config` is a plan: by field, a warning for each part that `sample` replaces and no flag settles."""
    planned, own = config.fields, sample.fields
    if not (planned.keys() & SPEEDUP_FIELDS or isinstance(planned.get("policy"), TunedPolicy)):
        return {}
    warnings = {}
    for name in PLAN_FIELDS:
        if name in planned and name not in flags.fields and own.get(name, planned[name]) != planned[name]:
            if name == "policy":
                what, fix = "its precision policy overrides that of", ""
            else:
                what = f"{name} is {own[name]}, which overrides the {planned[name]} of"
                fix = f", or set {name} with a flag"
            warnings[name] = (
                f"{sample.source}: {what} the plan {config.sources[name]}, so the plan's speed and quality do not "
                f"hold. Remove it from every sample that sets it{fix}."
            )
    return warnings
