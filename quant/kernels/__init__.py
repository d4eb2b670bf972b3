"""The Triton kernels mirror `cosmos3.quant.torch_ops`. Without a GPU, the tests check them and the code around them so:

- Each kernel equals torch under Triton's interpreter, with ragged sizes, ties and non-finite values
  (`tests/quant/test_kernels.py`).
- Each compiles for sm_80, 89, 90, 100 and 120 where its format exists, paired ones for 89 to 100, and fits in shared
  memory (`tests/quant/test_kernels_compile.py`).
- The linears equal float64 and int64 sums, and block scales lie where cuBLAS reads them (`tests/quant/test_linear.py`).
- Sparse attention equals comfy-kitchen's reference. Its GPU path runs through uncompiled FlexAttention
  (`tests/model/test_sparse_attention.py`).
- The choice of backend runs with stand-ins for FlashAttention and Sage (`tests/pipelines/test_attention_schedule.py`).
- A step of Nano at 720p passes torch's layout checks on the `meta` device (`tests/model/test_cuda_layout.py`).
- Generating, serving and chat run on a simulated GPU, whose tensors obey CUDA's rules and whose graphs replay. Kernels,
  `torch.compile` and races between streams are not simulated (`tests/model/test_simulated_gpu.py`).

The tests use torch 2.13 and triton 3.7.1. Torch 2.11 brings triton 3.6, whose interpreter works with numpy 2.2 but not
2.4.
"""
