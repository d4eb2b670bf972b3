"""What `cosmos3 quantize` writes, read by vLLM-Omni's built-in pipeline: its parsers, its layers and its loader.

Its attention and matmul kernels need a GPU, so they are left out, and nothing is computed.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL_FLAGS, policy
from safetensors.torch import load_file
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.quantization import modelopt
from vllm_omni.diffusion.data import TransformerConfig
from vllm_omni.diffusion.model_loader.checkpoint_adapters import get_checkpoint_adapter
from vllm_omni.diffusion.models.cosmos3 import transformer_cosmos3
from vllm_omni.diffusion.models.cosmos3.pipeline_cosmos3 import Cosmos3OmniDiffusersPipeline


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
    monkeypatch.setattr(modelopt, "select_linear_kernel", lambda *_, **__: None)
    monkeypatch.setattr(modelopt, "expose_input_quant_key", lambda *_: None)
    monkeypatch.setattr(transformer_cosmos3, "FrameworkAttention", torch.nn.Identity)
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        yield


@pytest.mark.parametrize("fmt", ["fp8", "nvfp4"])
def test_every_parameter_is_filled_and_the_policy_is_read(cli, checkpoints, tmp_path, without_kernels, fmt):
    (tmp_path / "one.json").write_text('{"prompt": "A red ball moves left."}')
    flags = ["-i", "one.json", *SMALL_FLAGS, "--additional-config", json.dumps(policy(2, 1))]
    assert cli("quantize", checkpoints() / "dense", "out", "--format", fmt, *flags).code == 0
    config = TransformerConfig.from_dict(json.loads((tmp_path / "out/transformer/config.json").read_text()))
    stored = load_file(tmp_path / "out/transformer/diffusion_pytorch_model.safetensors")

    pipeline = Cosmos3OmniDiffusersPipeline.__new__(Cosmos3OmniDiffusersPipeline)  # Less its tokenizer and codecs.
    torch.nn.Module.__init__(pipeline)
    host = SimpleNamespace(tf_model_config=config, quantization_config=config.quant_config, dtype=torch.bfloat16)
    sound = {name: config.get(name) for name in ("sound_gen", "sound_dim", "sound_latent_fps")}
    pipeline.transformer = transformer_cosmos3.Cosmos3VFMTransformer(host, **sound)
    adapter = get_checkpoint_adapter(pipeline, SimpleNamespace(subfolder="transformer"), config.quant_config, True)
    loaded = pipeline.load_weights(adapter.adapt((f"transformer.{name}", value) for name, value in stored.items()))

    parameters = dict(pipeline.named_parameters())
    assert parameters.keys() - loaded == set()
    for suffix in ("weight", "weight_scale", "input_scale"):
        theirs = parameters[f"transformer.gen_layers.1.cross_attention.to_q.{suffix}"]
        ours = stored[f"layers.1.self_attn.add_q_proj.{suffix}"]
        assert theirs.dtype == ours.dtype and torch.equal(theirs.float().flatten(), ours.float().flatten())
    schedule = pipeline.transformer.mixed_precision_runtime.config
    assert (schedule.first_steps, schedule.last_steps, schedule.reasoner) == (2, 1, "a16")
