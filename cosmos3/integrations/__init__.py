"""vLLM-Omni and Triton Inference Server can host the engine, with the fields and defaults of `cosmos3 serve`.

| Host | Version tested | Serves |
|---|---|---|
| vLLM-Omni | 0.30.0, with diffusers 0.40 and transformers 5.13 | video, images, sound, actions and transfer |
| Triton | 2.51, from `nvidia-pytriton` 0.7.0, with `numpy<2` | the same, and text |

On x86-64 Linux, `make test-vllm-omni` and `make test-triton` each build a venv under `build/`, start the real server on
loopback, and compare its clip with ours, pixel for pixel. They have passed on a CPU with tiny checkpoints. **Neither
host has run on a GPU.**
"""
