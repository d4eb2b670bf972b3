"""Fields of OpenAI's, vLLM's and vLLM-Omni's schemas that we lack. Clients send them at values that ask for nothing."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from cosmos3.errors import warn
from cosmos3.serve.errors import bad

# These tell who asked, not what for.
LABELS = ("user", "safety_identifier", "metadata", "request_id", "session_id", "prompt_cache_key")


class Lacking(NamedTuple):
    """Each field with its neutral values. Null is always one."""

    harmless: Mapping[str, tuple[Any, ...]]  # Another value gets a warning.
    essential: Mapping[str, tuple[Any, ...]]  # Another value is refused, as the reply would not be what was asked for.

    def remove(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        known = {**self.harmless, **self.essential}
        for name, value in sent.items():
            if name not in known or _is_among(value, known[name]):
                continue
            if name in self.essential:
                instead = "".join(f", or send {json.dumps(neutral)}" for neutral in known[name][:1])
                raise bad(name, f"is {value!r:.80}, which this server does not implement. Remove it{instead}.")
            warn(f"{name} has no effect: this server has no such setting.")
        return {name: value for name, value in sent.items() if name not in known and name not in LABELS}


def _each(names: str, *neutral: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), neutral)


def _is_among(value: Any, neutral: tuple[Any, ...]) -> bool:
    if isinstance(value, str) and len(value) < 100:  # A form holds only text.
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return value is None or value in neutral


MEDIA = Lacking(
    harmless=_each("guidance_scale_2 boundary_ratio short_edge layers bot_task sys_type style")  # For other models.
    | _each("true_cfg_scale strength frame_interpolation_exp frame_interpolation_scale", 1)
    | _each("enable_frame_interpolation vae_use_slicing vae_use_tiling store", False)
    | _each("frame_interpolation_model_path complexity frame_duration_ms")
    | _each("quality background moderation", "auto")
    | _each("start_time_seconds partial_images", 0)
    | {"generator_device": ("cpu",), "input_fidelity": ("low",)},
    essential=_each("num_outputs_per_prompt frame_count", 1)
    | _each("audio_reference mask markup previous_request_id encrypted_edit_state")
    | {"svg": (False,)},
)
LIVE = Lacking(  # SGLang's, on top of these.
    harmless=_each("enable_teacache enable_upscaling profile profile_all_stages", False)
    | _each("upscaling_model_path upscaling_scale num_profiled_timesteps allow_dynamic_batching x264_preset")
    | _each("realtime_causal_sink_size realtime_causal_kv_cache_num_frames")
    | {"output_quality": ("default",)},
    essential={"n": (1,), "enhance_prompt": (False,), "frustum_geometry": ()},
)
_TEXT = Lacking(
    harmless={"service_tier": ("auto", "default"), "verbosity": ("medium",), "stream_interval": (1,)}
    | {"prompt_cache_retention": ("in_memory", "in-memory"), "watermarking": (True, False)}
    | _each("prompt_cache_options prediction vllm_xargs", {})
    | _each("priority routed_experts_prompt_start", 0)
    | _each("truncation_side"),
    essential=_each("use_beam_search include_stop_str_in_output ignore_eos", False)
    | _each("return_tokens_as_token_ids return_token_ids return_token_offsets", False)
    | _each("skip_special_tokens spaces_between_special_tokens", True)
    | _each("min_p min_tokens", 0)
    | _each("length_penalty best_of", 1)
    | _each("stop_token_ids bad_words logprob_token_ids", [])
    | _each("structured_outputs kv_transfer_params ec_transfer_params repetition_detection", {})
    | _each("truncate_prompt_tokens prompt_logprobs allowed_token_ids cache_salt thinking_token_budget"),
)
CHAT = _TEXT._replace(
    essential={**_TEXT.essential, "modalities": (["text"],), "function_call": ("none", "auto")}
    | _each("add_generation_prompt include_reasoning", True)
    | _each("continue_final_message add_special_tokens return_prompt_text return_assistant_tokens_mask", False)
    | _each("functions documents", [])
    | _each("audio moderation web_search_options chat_template")
)
COMPLETION = _TEXT._replace(
    essential={**_TEXT.essential, "suffix": ("",), "add_special_tokens": (True,), "prompt_embeds": ()}
)
