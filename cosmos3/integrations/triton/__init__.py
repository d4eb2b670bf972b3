r"""Triton's Python backend needs cosmos3 with the extra `serve`. These commands add a model and call it.

```sh
cosmos3 triton models --model tiny-world --revision fp8 --no-guardrails
tritonserver --model-repository models --http-address 127.0.0.1 --allow-grpc false --allow-metrics false
curl http://127.0.0.1:8000/v2/models/cosmos3/generate \
    -d '{"text_input": "A red ball moves left.", "generation_parameters": "{\"seed\": 1}"}'
```

One model makes both media and text, so that they share the weights, and it takes many requests at once. For an instance
on each GPU, set `kind: KIND_GPU` in `config.pbtxt`. The model is decoupled, so use `/generate`, `/generate_stream` or
gRPC's stream, and not `/infer`. Outside NVIDIA's container, `tests/hosts/check_triton.py` shows the backend folder and
environment that Triton needs.

Triton's OpenAI frontend serves only text. Give it `--backend vllm`, the checkpoint's `text_tokenizer` folder as
`--tokenizer`, and `--lora-separator` to list adapters. Only its request builder has been tested.
"""
