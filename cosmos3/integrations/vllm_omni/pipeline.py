"""Our engine in the shape of a vLLM-Omni diffusion pipeline."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_omni.diffusion.cancellation import check_request_cancellation
from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.distributed.utils import get_local_device
from vllm_omni.errors import OmniClientError

from cosmos3.engine.interface import Output
from cosmos3.engine.loader import Loader
from cosmos3.errors import InputError, collect_warnings
from cosmos3.integrations.vllm_omni import ARCHITECTURE
from cosmos3.integrations.vllm_omni.fields import sent_fields, wants_image
from cosmos3.request.sources import parse_source
from cosmos3.request.types import MAX_FRAMES, MAX_SIDE, MAX_STEPS
from cosmos3.runtime.placement import Placement
from cosmos3.serve.errors import EXPECTED
from cosmos3.serve.rendering import describe_action, render
from cosmos3.serve.service import Limits, Settings, cancel_when, start_hosted, until

logger = init_logger("vllm.cosmos3")  # vLLM shows only the loggers below its own.

# The host has its own limits, and the engine refuses what cannot fit the memory.
LIMITS = Limits(
    body_bytes=sys.maxsize, pixels=MAX_SIDE**2, input_pixels=sys.maxsize, frames=MAX_FRAMES, steps=MAX_STEPS
)


class Cosmos3OmniPipeline(nn.Module):
    support_image_input = True
    supports_request_cancellation = True
    dummy_run_num_frames = 0  # The warm-up's two steps would be refused by a distilled checkpoint.

    def __init__(self, *, od_config: Any) -> None:
        super().__init__()
        _refuse_host_features(od_config)
        ours = {key: value for key, value in (od_config.additional_config or {}).items() if key.startswith("cosmos3")}
        defaults = parse_source({"additional_config": ours, "flow_shift": od_config.flow_shift}, "the server's options")
        settings = Settings(od_config.model, limits=LIMITS, defaults=defaults)
        placement = Placement.choose(get_local_device(), od_config.dtype)
        guardrails = bool((od_config.model_config or {}).get("guardrails", True))
        with set_default_torch_dtype(torch.float32), torch.device("cpu"):  # The host's loader has changed both.
            loader = Loader.open(od_config.model, od_config.revision, placement, guardrails)
            self.service = start_hosted(loader, settings)

    @classmethod
    def reference_video_decode_spec(cls, **request: Any) -> Any:
        """Have the same frames of an upload decoded as for the built-in pipeline."""
        from vllm_omni.diffusion.models.cosmos3.pipeline_cosmos3 import Cosmos3OmniDiffusersPipeline

        return Cosmos3OmniDiffusersPipeline.reference_video_decode_spec(**request)

    def load_weights(self, weights: Iterable[Any]) -> None:
        """The engine reads the checkpoint itself, so the host has no parameters to fill or to check."""

    @torch.inference_mode(False)  # Tensors made here go to the engine's thread, which is not in that mode.
    def forward(self, batch: Any) -> Any:
        [prompt] = batch.prompts
        params = batch.sampling_params
        warnings: list[str] = []
        try:
            with collect_warnings(warnings):
                work = render(self.service, sent_fields(prompt, params), params.num_outputs_per_prompt)
                outputs = asyncio.run(cancel_when(until(check_request_cancellation), work))
        except EXPECTED as error:
            failure = self.service.public(error)  # Returned, as the host turns whatever is raised here into a 500.
            return DiffusionOutput.from_exception(OmniClientError(failure.message, status_code=failure.status))
        # The host's replies have no place for either.
        for warning in warnings:
            logger.warning("%s: %s", batch.request_id, warning)
        logger.info("%s: cosmos3 ran %s", batch.request_id, ",".join(outputs[0].record["precision_trace"]))
        return DiffusionOutput(output=_envelope(outputs, wants_image(prompt)))


def make_gate(od_config: Any) -> Callable[[Any], Any]:
    """The pre-processing hook. Without it, the host's worker would open an adapter's path before we see the request."""

    def gate(request: Any) -> Any:
        if request.sampling_params.lora_request is not None:
            raise OmniClientError(f"lora is not supported by {ARCHITECTURE}. Use `cosmos3 serve --lora-dir`.")
        return request

    return gate


def _refuse_host_features(config: Any) -> None:
    """These act on a pipeline's modules, and the engine shows the host none."""
    asked = {
        "more than one GPU": (config.num_gpus or 1) > 1,
        "offloading": config.enable_cpu_offload or config.enable_layerwise_offload or config.diffusion_offload_config,
        "--cache-backend": config.cache_backend not in (None, "none"),
        "--enable-sleep-mode": config.enable_sleep_mode,
        "--lora-path": config.lora_path,
        "--quantization": config.quantization_config is not None and not config.quantization_config_is_auto_detected,
    }
    if names := [name for name, is_asked in asked.items() if is_asked]:
        raise InputError(f"{ARCHITECTURE} cannot run with {' or '.join(names)}. See docs/reference/hosts.md.")


def _envelope(outputs: Sequence[Output], as_images: bool) -> dict[str, Any]:
    record = outputs[0].record
    clips = [output.content for output in outputs]
    if as_images:
        return {"payload": {"image": [Image.fromarray(clip[0]) for clip in clips]}, "metadata": {}}
    payload: dict[str, Any] = {"video": clips}
    metadata: dict[str, Any] = {"video": {"fps": record["fps"]}}
    if outputs[0].sound is not None:
        payload["audio"] = [output.sound for output in outputs]
        metadata["audio"] = {"sample_rate": record["run"]["sound_sampling_rate"]}
    if outputs[0].action is not None:
        payload["actions"] = np.array([output.action for output in outputs])
        metadata["actions"] = describe_action(outputs[0])
    return {"payload": payload, "metadata": metadata}
