"""`cosmos3 quantize` writes FP8 and NVFP4 in ModelOpt's layout. Only cosmos3 reads its INT8.

- **ModelOpt 0.49.** Plain weights and their scales equal its own bit for bit, and input scales within 1e-4. Under the
  scales that it chose, `--gptq` rounds as ModelOpt's GPTQ does. A smoothed checkpoint, decoded by ModelOpt and run by
  diffusers, gives our latents within 1e-3. The NVFP4 config follows ModelOpt's and vLLM-Omni's code, as we have seen
  none from NVIDIA.
- **vLLM-Omni 0.30** parses a plain checkpoint's config and policy, and fills every parameter, which
  `make test-vllm-omni` checks. Generating needs its GPU kernels, and is untested.
- **vLLM-Omni with `--max-size`** is untested. The config has ModelOpt's `MIXED_PRECISION` form, on which its code
  refuses a policy. Store none, with `--set cosmos3_mixed_precision.enabled=false`.
- **diffusers 0.43** cannot read them. With ModelOpt 0.49, it raises `TypeError` on the quantization config.
"""
