# As release 0.1 read it. Later releases must still open it, so it is never edited.
format_version: 1
num_steps: 6
guidance_scale: 3.5
resolution: 256
aspect_ratio: 4:3
additional_config:
  cosmos3_mixed_precision:
    first_steps: 2
    last_steps: 1
    reasoner: native
