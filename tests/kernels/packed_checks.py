"""Compiles the Triton kernel for a named card, and reads its machine code. Run by `test_triton_kernel.py`.

`packed_checks.py table 86 [PACKING ...]` prints the instructions for each weight, with every tile and 16-bit dtype.
"""

import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from packings import ALL_PACKINGS
from spanwise.kernels.packed.routing import ByExpert
from spanwise.kernels.packed.tiling import TILES, tile_product
from spanwise.kernels.packed.triton_kernel import arguments, packed_product
from support.sass import of_triton

SHARED_MEMORY = 99 * 1024  # the least of these cards
FOUR_BITS, HALVES = ("4bit", "act-order", "mxfp4"), (torch.bfloat16, torch.float16)
# The other variants, which the cards share out. Each has a packing, a dtype, a count, and whether it is of experts.
OTHERS = {
    "86": [("4bit", torch.bfloat16, 128, False), ("8bit", torch.float32, 64, False)],
    "89": [("act-order", torch.float16, 32, False), ("full-size", torch.float16, 1, True)],
    "90": [("mxfp4", torch.bfloat16, 64, True), ("fp8-blocks", torch.bfloat16, 1, False)],
    "120": [("8bit-groups", torch.float16, 64, False), ("full-size", torch.bfloat16, 128, True)],
}


def instructions_per_weight(capability, name, dtype, count, has_experts=False, columns=2048):
    """In the kernel's loop, as a launch would specialize it. It must fit in registers and in shared memory."""
    shape, packing = (*[2] * has_experts, 1024, columns), ALL_PACKINGS.get(name)
    matrix = packing.empty(shape, "cpu") if packing else torch.empty(shape, dtype=dtype)
    routed = ByExpert(torch.arange(count), torch.arange(3)) if has_experts else None
    tiling = tile_product(count, *shape[-2:], packing.bits if packing else 16, dtype, 82, 2 * has_experts)
    inputs, output = (torch.empty(count, size, dtype=dtype) for size in (columns, 1024))
    kernel = compile_as_launched(capability, arguments(inputs, matrix, routed, tiling, output))
    code = of_triton(kernel)
    assert code.spilled == 0, (name, dtype, count, code.spilled)
    assert kernel.metadata.shared <= SHARED_MEMORY, (name, dtype, count, kernel.metadata.shared)
    return len(code.loops[0]) * 32 * tiling.tile.warps / (tiling.tile.rows * tiling.tile.columns)


def compile_as_launched(capability, given):
    backend = make_backend(target := GPUTarget("cuda", int(capability), 32))
    bound = create_function_from_signature(packed_product.signature, packed_product.params, backend)(**given)
    options, *source = packed_product._pack_args(backend, given, *bound)
    return triton.compile(ASTSource(packed_product, *source), target, vars(options))


def compile_all():
    """With 16 inputs, which take more instructions than fewer do. The dtypes take turns."""
    for turn, (capability, name) in enumerate(product(OTHERS, FOUR_BITS)):
        count = instructions_per_weight(capability, name, HALVES[turn % 2], 16)
        assert count <= 4, (capability, name, count)
    for capability, name, most in (("90", "Q4_K", 4), ("86", "Q6_K", 4.5), ("120", "IQ4_XS", 5)):
        count = instructions_per_weight(capability, name, torch.bfloat16, 16)
        assert count <= most, (capability, name, count)
    for capability, variants in OTHERS.items():
        for variant in variants:
            instructions_per_weight(capability, *variant)
    print("it compiles")


def table(capability, *names):
    for name, dtype in product(names or FOUR_BITS, HALVES):
        counts = (instructions_per_weight(capability, name, dtype, tile.inputs) for tile in TILES)
        print(name, dtype, *(f"{tile.inputs}: {count:.2f}" for tile, count in zip(TILES, counts, strict=True)))


if __name__ == "__main__":
    {"compile": compile_all, "table": table}[sys.argv[1]](*sys.argv[2:])
