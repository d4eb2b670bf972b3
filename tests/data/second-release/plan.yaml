# From `cosmos3 tune`, for cpu:
# 1.00 times as fast as computing every step at A16, at a mean of 100.0 dB and a worst of 100.0 dB on 5 clips that the search did not see.
num_inference_steps: 8
pass_budget: 1.0
cosmos3_tuned_precision:
  format_version: 1
  num_steps: 8
  a16_steps: [0, 1, 2, 3, 4, 5, 6, 7]
  pinned_layers: []
  reasoner: a16
