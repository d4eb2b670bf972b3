"""The linear class of each format."""

import torch

from cosmos3.quant.formats import Format
from cosmos3.quant.fp8 import Fp8Linear
from cosmos3.quant.int8 import Int8Linear
from cosmos3.quant.linear import Linear
from cosmos3.quant.nvfp4 import Nvfp4Linear

LINEARS: dict[Format, type[Linear]] = {cls.format: cls for cls in (Linear, Fp8Linear, Nvfp4Linear, Int8Linear)}

# A linear's stored weight tells its format, whatever the checkpoint's config says of the whole.
FORMAT_OF_WEIGHT = {torch.float8_e4m3fn: Format.FP8, torch.uint8: Format.NVFP4, torch.int8: Format.INT8}
