"""Random blocks of GGUF's types, and what the `gguf` package makes of them."""

import gguf
import numpy as np
import torch

NEWER = {"Q1_0": (128, 18), "Q2_0": (64, 18), "F8_E4M3": (1, 1)}  # than the package, with their columns and bytes


def reference(kind, data):
    if kind == "F8_E4M3":
        return data.view(torch.float8_e4m3fn).float()
    if kind in NEWER:
        blocks, bits = data.unflatten(-1, (-1, 18)), int(kind[1])
        codes = (blocks[..., 2:, None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(-2)
        return ((codes * (3 - bits) - 1) * blocks[..., :2].contiguous().view(torch.float16).float()).flatten(-2)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


def random_rows(kind, shape):
    """Random bytes for weights of this shape, but for blocks whose weights are huge, tiny or no numbers."""
    columns, size = NEWER.get(kind) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = np.prod(shape) // columns
    blocks = torch.randint(256, (8 * count, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    largest = reference(kind, blocks).abs().amax(1)
    return blocks[(largest < 1e4) & (largest > 1e-30)][:count].view(*shape[:-1], -1)
