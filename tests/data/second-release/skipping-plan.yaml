# From `cosmos3 tune`, for cpu:
# 1.44 times as fast as computing every step, at a mean of 31.4 dB and a worst of 27.6 dB on 5 clips that the search did not see.
num_inference_steps: 8
pass_budget: 1.0
step_cache: 0.5
