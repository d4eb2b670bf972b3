"""Checkpoints are read from safetensors and JSON files. Nothing in one is ever unpickled or run.

cosmos3 implements the layout and the maths of the repositories below, and of their fine-tuned or quantized copies.
**None of them has been run yet.** [`cosmos3 doctor`](commands.md#cosmos3-doctor) checks yours against diffusers.

| `nvidia/Cosmos3-…` | What it is |
|---|---|
| `Nano`, `Super`, `Edge` | The general models. |
| `Nano-Policy-DROID`, `Edge-Policy-DROID` | Robot policies. |
| `Super-Text2Image`, `Super-Image2Video` | Models for one task. Each has a distilled copy, ending in `-4Step`. |
| `Nano-Sim-Bimanual`, `Nano-Sim-Transfer` | Causal models, which follow actions or a control video. |
| `Nano-Sim-Auto`, `Nano-Transfer-Auto` | Multiview driving models, which are refused. |

FP8 weights are in the revision `fp8`, or in the repository whose name ends in `-FP8`. Only the files that a run needs
are downloaded, and a dry run needs just the configs. Offline, with `HF_HUB_OFFLINE=1` or `local_files_only=True`, a
cache that diffusers filled loads too. A warning then names the defaults that it lacks.
"""
