"""A split shares one clip among processes, called ranks, each with its own device.

Splits are tested on CPUs with gloo. **They have not run on GPUs**, where they use NCCL. They work with every weight
format and with LoRA, but not with `--compile` or a causal checkpoint.

Rank 0 alone reads the inputs, draws the noise, plans each step, decodes and writes. Every rank needs the same kind of
GPU, and the checkpoint at the same path. `--max-memory` is for each rank, and `--dry-run` shows the plan without
`torchrun`. The run record names the layout in `run.parallel`.

`guidance` cannot use paired rounding, so its native steps equal one device's only under `guidance_rounding=separate`,
and it refuses the record of a paired run. Paired passes enter a `pipeline` together, so its stages overlap only under
`separate`, or with several requests.
"""
