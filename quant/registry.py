"""The linear class of each format, which is also its descriptor."""

from cosmos3.quant.formats import Format
from cosmos3.quant.fp8 import DynamicFp8Linear, Fp8Linear
from cosmos3.quant.int8 import Int8Linear
from cosmos3.quant.linear import Linear
from cosmos3.quant.nvfp4 import Nvfp4Linear
from cosmos3.quant.weight_only import Nf4Linear, RotatedInt4Linear, RotatedInt8Linear

LINEARS: dict[Format, type[Linear]] = {
    linear.format: linear
    for linear in (
        *(Linear, Fp8Linear, DynamicFp8Linear, Int8Linear, Nvfp4Linear),
        *(Nf4Linear, RotatedInt8Linear, RotatedInt4Linear),
    )
}
WEIGHT_ONLY = (Format.NF4, Format.CONVROT_INT8, Format.CONVROT_INT4)  # These are read, but never packed.
STORED = (Format.FP8, Format.INT8, Format.NVFP4)  # Those that `cosmos3 quantize` writes.
AT_LOAD = {"fp8": Format.FP8_DYNAMIC, "int8": Format.INT8}  # By the value of the option `quantization`.


def format_of_weight(dtype: object) -> Format:
    """A linear's stored weight tells its format, whatever the checkpoint's config says of the whole."""
    return next((fmt for fmt in STORED if LINEARS[fmt].layout(0, 0)["weight"][1] == dtype), Format.DENSE)
