"""The vLLM-Omni plugin. Every vLLM process imports this file, whichever model it serves, so it loads nothing."""

import sys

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
