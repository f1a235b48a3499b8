"""The time of a prefill chunk's products with packed weights, over that with 16-bit weights, by the roofline.

    python -m benchmarks.packed_prefill [--every-block] [CARD ...]

It is an estimate from a simulated card's counts, with hollow weights. The instructions that decode aren't counted.
A sample of a CUDA C kernel's blocks misses what the others leave in the cache. `--every-block` runs them all, for the
two smallest matrices.
"""

import argparse

import torch

from spanwise.hardware.roofline import KERNEL_SECONDS
from spanwise.kernels.packed.layout import Packing
from spanwise.quantization.formats.ggml import PACKINGS
from spanwise.quantization.layers.fast_paths import KERNELS
from spanwise.utils.scoped import patched
from support import hollow

WEIGHTS = {"4 bits": Packing("uint4", 32), "Q4_K": PACKINGS["Q4_K"]}
# How many matrices of each shape an attention layer of Qwen3.5 27B has.
LAYER = {(12288, 5120): 1, (1024, 5120): 2, (5120, 6144): 1, (17408, 5120): 2, (5120, 17408): 1}
SMALLEST = (1024, 5120), (5120, 6144)
CHUNKS = (256, 1024)


def seconds(rig, packing: Packing | None, shape: tuple[int, int], tokens: int) -> float:
    inputs = torch.empty(tokens, shape[1], dtype=torch.float16, device="cuda")
    matrix = packing.empty(shape, inputs.device) if packing else inputs.new_empty(shape)
    torch.cuda.synchronize()
    rig.start_roofline()
    if packing:
        next(kernel for kernel in KERNELS if kernel.runs(matrix, inputs.dtype)).product(inputs, matrix)
    else:
        torch.mm(inputs, matrix.T)
    torch.cuda.synchronize()
    return rig.seconds[0].total() + KERNEL_SECONDS * rig.kernels[0].total()


def ratios(rig, layer: dict[tuple[int, int], int], packing: Packing, tokens: int) -> str:
    """The whole layer's, and that of its worst matrix."""
    packed, full = (torch.tensor([seconds(rig, each, shape, tokens) for shape in layer]) for each in (packing, None))
    counts = torch.tensor([*layer.values()])
    return f"{(counts * packed).sum() / (counts * full).sum():.2f} ({(packed / full).max():.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cards", nargs="*", default=["RTX3090", "T4", "P40"])
    parser.add_argument("--every-block", action="store_true")
    options, cases = parser.parse_args(), [(name, tokens) for name in WEIGHTS for tokens in CHUNKS]
    layer = {shape: LAYER[shape] for shape in SMALLEST} if options.every_block else LAYER
    strides = (1,) if options.every_block else hollow._STRIDES
    print(f"| Card | {' | '.join(f'{name}, {tokens:,} rows' for name, tokens in cases)} |")
    for card in options.cards:
        with patched(hollow, _STRIDES=strides), hollow.hollow_simulation(card) as rig:
            cells = [ratios(rig, layer, WEIGHTS[name], tokens) for name, tokens in cases]
        print(f"| {card} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
