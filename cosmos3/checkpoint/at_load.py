"""`quantization` turns a dense checkpoint into `fp8` or `int8` as it loads. All else then treats it as one stored so.

Both give each output channel and each token a scale of its own, so nothing is calibrated. INT8 gives the same result as
`cosmos3 quantize`. FP8 rounds the weights as that does, but keeps more of the smallest. The policy is 3/3 unless you
give another.

- The CPU quantizes one linear layer at a time, so the dense model never has to fit in memory.
- The codes go to a temporary file, which goes when the process ends. It takes half the transformer's size in `TMPDIR`,
  for each rank and each replica. Where `/tmp` is in memory, set `TMPDIR` to a folder on disk.
- The record holds the choice as `run.quantization`. A batch does not count clips made with another as finished, and
  replaying a record without `--model` applies it again.
- `compare` and `tune` take the dense weights as their reference.
- FP8's matmul applies the scales itself in bfloat16. In other dtypes, and on Windows, they take a further pass. Neither
  has run on a GPU.
"""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.names import LinearSpec
from cosmos3.checkpoint.shards import AGAIN, Shards
from cosmos3.checkpoint.views import ShardsView
from cosmos3.errors import InputError
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS

ALIGNMENT = 64


class QuantizedAtLoad(ShardsView):
    """The codes go to a temporary file, and are mapped from there whenever a block streams.

    The file has no name, so it goes with the process, however that ends.
    """

    def __init__(self, dense: Shards, linears: Mapping[str, LinearSpec], fmt: Format) -> None:
        super().__init__(dense)
        _check_space(sum(LINEARS[fmt].nbytes(*linear.shape) for linear in linears.values()), fmt)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the weights)
        weakref.finalize(self, self._file.close)
        self._spans: dict[str, range] = {}
        for name, linear in tqdm(linears.items(), "quantizing", unit="linear", disable=None, leave=False, delay=1):
            self.present(name, fmt, linear.shape)
            for suffix, tensor in self._quantize(f"{name}.weight", fmt).items():
                self._append(f"{name}.{suffix}", tensor)
        self._file.flush()

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        spans = {key: self._spans[key] for key in keys if key in self._spans}
        tensors = self.stored.read(key for key in keys if key not in spans)
        if not spans:
            return tensors
        start = min(span.start for span in spans.values())
        stop = max(span.stop for span in spans.values())
        mapped = torch.from_numpy(np.memmap(self._file, mode="c", offset=start, shape=stop - start))
        for key, span in spans.items():
            _, shape, dtype = self.entries[key]
            assert isinstance(dtype, torch.dtype)
            tensors[key] = mapped[span.start - start : span.stop - start].view(dtype).view(shape)
        return tensors

    def _quantize(self, key: str, fmt: Format) -> dict[str, Tensor]:
        """On the CPU, so that every device gets the same codes, and the GPU's memory plan holds."""
        weight = self.stored.read([key])[key]
        packed = LINEARS[fmt].pack(weight, torch.ones(()))
        if not packed["weight_scale"].isfinite().all():
            raise InputError(f"{self.entries[key].file}: {key} is not finite. {AGAIN}")
        return packed

    def _append(self, key: str, tensor: Tensor) -> None:
        start = self._file.tell()
        self._file.write(tensor.view(torch.uint8).numpy().data)
        self._file.write(bytes(-tensor.nbytes % ALIGNMENT))
        self._spans[key] = range(start, start + tensor.nbytes)


def _check_space(needed: int, fmt: Format) -> None:
    folder = tempfile.gettempdir()
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"quantization keeps {needed / 1e9:.1f} GB of {fmt.bits}-bit weights in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Free some, or set TMPDIR to a folder on a larger disk."
        )
