"""The linear class of each format, which is also its descriptor."""

from importlib import import_module

from cosmos3.quant.formats import Format
from cosmos3.quant.linear import Linear

LINEARS: dict[Format, type[Linear]] = {Format.DENSE: Linear} | {
    fmt: getattr(import_module(f"cosmos3.quant.{fmt}"), f"{fmt.title()}Linear")
    for fmt in Format
    if fmt is not Format.DENSE
}


def format_of_weight(dtype: object) -> Format:
    """A linear's stored weight tells its format, whatever the checkpoint's config says of the whole."""
    return next((fmt for fmt, linear in LINEARS.items() if linear.layout(0, 0)["weight"][1] == dtype), Format.DENSE)
