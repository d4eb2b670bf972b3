r"""Install the extra `vllm-omni`, or `serve` beside your vLLM-Omni. Nothing changes until you name our pipeline.

```sh
VLLM_NO_USAGE_STATS=1 vllm serve cosmos3/tiny_world/fp8 --omni --model-class-name Cosmos3EnginePipeline \
    --host 127.0.0.1 --port 8000 --no-guardrails --additional-config '{"cosmos3_mixed_precision": {"first_steps": 5}}'
curl http://127.0.0.1:8000/v1/videos/sync -F prompt='A red ball moves left.' -F seed=1 -o clip.mp4
```

Without a GPU, this needs the platform in `tests/hosts/cpu_platform.py`.

- The keys of `additional_config` that start with `cosmos3` set the server's precision policy, which may be a tuned one.
  A request can bring its own in `extra_params.additional_config`.
- `extra_params` takes our request fields as well as vLLM-Omni's. An unknown one gets 400.
- Media must be uploads or data URLs, and a path or URL in `extra_params` gets 400. The host itself fetches the URL of
  an `image_reference` or `video_reference`, before we see the request.
- On the video routes, `num_frames=1` means the default, because the host passes an absent value as 1.
- The precision trace and warnings go to the server's log, under the request's id.
- Guardrails are on unless you pass `--no-guardrails`.
- One request runs at a time. Deleting a job stops it at the next step.

The server refuses to start with more than one GPU, offloading, `--cache-backend`, `--enable-sleep-mode`, `--lora-path`
or `--quantization`. Instead, the engine streams weights by itself when they do not fit, `pass_budget` or `sea_cache`
skips steps, and `cosmos3 quantize` quantizes. A request cannot have `lora` or a robot policy's `observation`; `cosmos3
serve` takes both.
"""

import sys  # Every vLLM process imports this file, whichever model it serves, so it loads nothing more.

ARCHITECTURE = "Cosmos3EnginePipeline"


def register() -> None:
    """Under a new name, so that the built-in pipeline stays unless `--model-class-name` asks for ours."""
    from vllm_omni.diffusion.registry import register_diffusion_model

    # vLLM-Omni looks up what a pipeline can do by its class's name, so the class has that of the built-in one.
    register_diffusion_model(ARCHITECTURE, f"{__name__}.pipeline", "Cosmos3OmniPipeline", "make_gate")


def register_early() -> None:
    """vLLM-Omni's server decides whether a pipeline makes videos before it loads its own plugins, but after vLLM's."""
    if "vllm_omni.entrypoints.openai.api_server" in sys.modules:
        register()
