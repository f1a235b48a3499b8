"""Times the CPU's products over the linear layers of a model, with random weights that are too many for any cache.

    python -m benchmarks.cpu_products --hidden 960 --inner 2560 --layers 32

With ATEN_CPU_CAPABILITY=avx2, they are compiled as for a processor without AVX-512.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spanwise.kernels.packed.cpu_product import IN_16_BITS, full_size_linear
from spanwise.kernels.packed.layout import Packing
from spanwise.quantization.formats import ggml
from spanwise.quantization.rounding import PACKINGS

_PACKINGS = PACKINGS | {"fp8": Packing("fp8", 128, torch.float32, 128)}
_PACKINGS |= {kind: packing for kind, packing in ggml.PACKINGS.items() if packing.code != "blocks"}
_FULL_SIZE = {"bfloat16": full_size_linear, "float16": full_size_linear, "pytorch": torch.nn.functional.linear}


def random_layer(kind: str, rows: int, columns: int) -> tuple[Callable[[Tensor], Tensor], int]:
    """A product, and the bytes that it reads."""
    if kind in _FULL_SIZE:
        weight = torch.randn(columns).to(dtype_of(kind)).repeat(rows, 1)
        return lambda inputs: _FULL_SIZE[kind](inputs, weight, None), weight.nbytes
    matrix = _PACKINGS[kind].empty((rows, columns), torch.device("cpu"))
    matrix.codes.copy_(torch.randint(8, 127, matrix.codes.shape[1:]))
    codes, *others = (plane for plane in matrix.planes if plane is not None)
    for plane in others:
        plane.fill_(120)
    return partial(IN_16_BITS.product, matrix=matrix), codes.nbytes + sum(plane.nbytes for plane in others)


def dtype_of(kind: str) -> torch.dtype:
    return torch.float16 if kind == "float16" else torch.bfloat16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("hidden", 960), ("inner", 2560), ("keys", 320), ("layers", 32):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--kinds", nargs="+", default=["bfloat16", "4bit", "8bit"], choices=[*_FULL_SIZE, *_PACKINGS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 256])
    options = parser.parse_args()
    hidden, inner, keys = options.hidden, options.inner, options.keys
    shapes = ([(hidden, hidden), (keys, hidden), (inner, hidden)] * 2 + [(hidden, inner)]) * options.layers
    weights = sum(rows * columns for rows, columns in shapes)
    for kind in options.kinds:
        products, sizes = zip(*(random_layer(kind, *shape) for shape in shapes), strict=True)
        for tokens in options.tokens:
            inputs, times = {size: torch.randn(tokens, size).to(dtype_of(kind)) for size in (hidden, inner)}, []
            for _ in range(2 + int(10 / tokens**0.5)):
                start = time.perf_counter()
                for product, (_, columns) in zip(products, shapes, strict=True):
                    product(inputs[columns])
                times.append(time.perf_counter() - start)
            best = min(times)
            rates = f"{sum(sizes) / best / 1e9:5.1f} GB/s {2 * tokens * weights / best / 1e9:6.0f} GFLOP/s"
            print(f"{kind:9} {tokens:4} tokens {best * 1e3:8.2f} ms {rates}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
