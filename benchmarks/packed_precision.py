"""How far the weights that the GPU kernels multiply are from a GGUF file's, on simulated cards.

    python -m benchmarks.packed_precision FILE.gguf ...

A figure is the RMS error over that of rounding each weight once, in some rows of the last matrix of each type.
"""

import sys

import gguf
import torch

import spanwise
from spanwise.kernels.packed import cuda
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.quantization.formats.ggml import PACKINGS, read_blocks

ROWS, COLUMNS, AT_ONCE = 64, 256, 128
CASES = (
    ("RTX3090", TritonProduct(), torch.bfloat16),
    ("RTX3090", TritonProduct(), torch.float16),
    ("T4", cuda.ON_TENSOR_CORES, torch.float16),
    ("P40", cuda.ON_FLOAT32_CORES, torch.float16),
)


def roundings(tensor: gguf.ReaderTensor, card: str, kernel, dtype: torch.dtype) -> float:
    """A product with the identity shows the weights."""
    columns, size = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    blocks = tensor.data.reshape(-1, size)[: ROWS * COLUMNS // columns].reshape(ROWS, -1)
    exact = torch.tensor(gguf.dequantize(blocks, tensor.tensor_type))
    with spanwise.simulate(card, real_kernels=True):
        matrix = read_blocks(tensor.tensor_type.name, torch.tensor(blocks)).map(torch.Tensor.cuda)
        parts = torch.eye(COLUMNS, dtype=dtype).split(AT_ONCE)
        weights = torch.cat([kernel.product(part.cuda(), matrix).cpu() for part in parts]).T
    return float((weights - exact).norm() / (exact.to(dtype) - exact).norm())


if __name__ == "__main__":
    tensors = {each.tensor_type.name: each for path in sys.argv[1:] for each in gguf.GGUFReader(path).tensors}
    print(f"| Type | {' | '.join(f'{card}, {dtype}' for card, _, dtype in CASES)} |")
    for kind, tensor in tensors.items():
        if kind in PACKINGS and not PACKINGS[kind].block_type:
            print(f"| {kind} | {' | '.join(f'{roundings(tensor, *case):.2f}' for case in CASES)} |", flush=True)
