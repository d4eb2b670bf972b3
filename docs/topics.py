"""The docstrings that make up each page of the reference. A section is a heading, and then modules or their members."""

TOPICS: dict[str, list[tuple[str, ...]]] = {
    "Request fields": [
        ("", "cosmos3.request.sources"),
    ],
    "Modes": [
        ("Images and videos", "cosmos3.pipelines.modes.scene"),
    ],
    "Commands": [
        ("", "cosmos3.cli"),
    ],
    "Python": [
        ("", "cosmos3"),
    ],
    "Routes": [
        ("Limits", "cosmos3.serve.service:Limits"),
    ],
    "Files": [
        ("Tables", "cosmos3.request.tables"),
    ],
    "Checkpoint formats": [
        ("Adapters", "cosmos3.checkpoint.lora"),
    ],
    "GPUs": [
        ("The memory plan", "cosmos3.pipelines.memory"),
    ],
    "Hosts": [
        ("vLLM-Omni", "cosmos3.integrations.vllm_omni"),
    ],
}

# What users handle without importing it. The names in `cosmos3.__all__` follow these.
PYTHON_CLASSES = [
    "cosmos3.api.engine:Frontend",
    "cosmos3.api.rollout:Rollout",
]
