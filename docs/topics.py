"""The docstrings that make up each page of the reference. A section is a heading, and then modules or their members."""

TOPICS: dict[str, list[tuple[str, ...]]] = {
    "Request fields": [
        ("", "cosmos3.request.sources"),
        ("Which setting wins", "cosmos3.request.sources:stack", "cosmos3.request.presets"),
    ],
    "Modes": [
        ("", "cosmos3.pipelines.modes", "cosmos3.pipelines.resolve:warn_if_untrained"),
        ("Editing an image", "cosmos3.pipelines.modes.scene:EditMode"),
        ("Long clips", "cosmos3.pipelines.modes.scene:_resolve_chunks"),
        ("Transfer", "cosmos3.pipelines.modes.transfer"),
        ("Skipping steps", "cosmos3.pipelines.skipping"),
        ("Distilled checkpoints", "cosmos3.pipelines.resolve:_resolve_distilled"),
        ("Text from the reasoner", "cosmos3.request.text", "cosmos3.engine.text.upsample"),
    ],
    "Commands": [
        ("", "cosmos3.cli"),
        ("Guardrails", "cosmos3.engine.guardrail"),
    ],
    "Python": [
        ("", "cosmos3"),
    ],
    "Routes": [
        ("Limits", "cosmos3.serve.service:Limits"),
    ],
    "Files": [
        ("Sample and config files", "cosmos3.request.files", "cosmos3.request.documents", "cosmos3.request.deploy"),
        ("Tables", "cosmos3.request.table_formats", "cosmos3.request.tables"),
        ("Media", "cosmos3.media.read", "cosmos3.media.fetch", "cosmos3.media.pixels:as_frames"),
        ("Run records", "cosmos3.engine.record"),
        ("Outputs", "cosmos3.batch.destinations"),
        ("Resuming and replacing", "cosmos3.batch.resume"),
        ("The index", "cosmos3.batch.index"),
        ("Decisions", "cosmos3.batch.decisions:Decision"),
        ("Reading a LeRobot dataset", "cosmos3.media.lerobot"),
        ("Writing a LeRobot dataset", "cosmos3.batch.lerobot"),
    ],
    "Checkpoint formats": [
        ("", "cosmos3.checkpoint"),
        ("Formats", "cosmos3.checkpoint.quantization"),
        ("Swizzled NVFP4 scales", "cosmos3.checkpoint.swizzled"),
        ("Smoothed checkpoints", "cosmos3.checkpoint.weights:Smoothing"),
        ("NF4 and ConvRot", "cosmos3.checkpoint.community"),
        ("Quantizing at load", "cosmos3.checkpoint.at_load"),
        ("Training exports", "cosmos3.checkpoint.export"),
        ("When a checkpoint changes", "cosmos3.checkpoint.source:Source"),
        ("Adapters", "cosmos3.checkpoint.lora"),
        ("Tuned policies", "cosmos3.quant.tuned:TunedPolicy"),
        ("Other readers", "cosmos3.tools.quantize"),
        ("What is refused", "cosmos3.checkpoint.config:open_checkpoint"),
    ],
    "GPUs": [
        ("", "benchmarks.gpu_check"),
        ("The memory plan", "cosmos3.pipelines.memory"),
        ("Planning for a card", "cosmos3.quant.cards"),
        ("Other machines", "cosmos3.runtime.placement"),
        ("What runs on a GPU", "cosmos3.quant.ops"),
        ("Paired rounding", "cosmos3.quant.torch_ops"),
        ("How kernels are chosen", "cosmos3.quant.kernels.dispatch"),
        ("CUDA graphs", "cosmos3.model.graphs"),
        ("Attention", "cosmos3.model.attention.backends", "cosmos3.model.attention.sparse"),
        ("How it is checked without a GPU", "cosmos3.quant.kernels"),
    ],
    "Hosts": [
        ("vLLM-Omni", "cosmos3.integrations.vllm_omni"),
    ],
}

# The Python page, in order. Any other names in `cosmos3.__all__` follow these.
PYTHON_CLASSES = [
    "cosmos3.api.engine:Frontend",
    "cosmos3.api.pipeline:Cosmos3Pipeline",
    "cosmos3.api.engine:Cosmos3Engine",
    "cosmos3.api.engine:Cosmos3Output",
    "cosmos3.batch.api:generate_batch",
    "cosmos3.batch.report:BatchReport",
    "cosmos3.batch.report:SampleOutcome",
    "cosmos3.tools.review:Cosmos3Review",
    "cosmos3.tools.review:ReviewedClip",
    "cosmos3.api.rollout:Rollout",
]
