"""The bytes that packed products move on simulated old cards, over their stored bytes, at real models' sizes.

python -m benchmarks.old_gpus [CARD ...]
"""

import sys

import torch

import spanwise
from spanwise.kernels.packed import cuda
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import Routing
from spanwise.quantization.formats.ggml import PACKINGS

FOUR_BITS = Packing("uint4", 32)
LAYERS = {  # the head and the experts are a part of the real ones
    "4 bits, 1024 by 5120": (FOUR_BITS, (1024, 5120)),
    "4 bits, 5120 by 6144": (FOUR_BITS, (5120, 6144)),
    "8 bits, 4096 by 5120": (Packing("int8"), (4096, 5120)),
    "FP8, 1024 by 5120": (Packing("fp8", 128, torch.float32, block_rows=128), (1024, 5120)),
    "4 bits, 2 of 32 experts, 2048 by 768": (FOUR_BITS, (32, 2048, 768)),
    **{f"{kind}, 1024 by 5120": (PACKINGS[kind], (1024, 5120)) for kind in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0")},
    "Q4_K, 2 of 32 experts, 2048 by 768": (PACKINGS["Q4_K"], (32, 2048, 768)),
}
COUNTS = (1, 4, 16, 32, 64)


def ratio(rig, packing: Packing, shape: tuple[int, ...], count: int) -> float:
    matrix = packing.empty(shape, torch.device("cuda")).map(torch.Tensor.zero_)
    kernel = cuda.ON_TENSOR_CORES if cuda.ON_TENSOR_CORES.runs(matrix, torch.float16) else cuda.ON_FLOAT32_CORES
    stored = sum(plane.nbytes for plane in matrix.planes if plane is not None)
    inputs = torch.zeros(count, shape[-1]).half().cuda()
    chosen = torch.rand(count, shape[0], generator=torch.Generator().manual_seed(0)).topk(2).indices
    routing = Routing(chosen.cuda(), shape[0])
    rig.start_roofline()
    if len(shape) == 3:
        kernel.experts_product(inputs, matrix, routing)
        stored *= len(chosen.unique()) / shape[0]
    else:
        kernel.product(inputs, matrix)
    return rig.bytes_moved[0].total() / stored


if __name__ == "__main__":
    for card in sys.argv[1:] or ("T4", "P40"):
        print(f"| {card} | {' | '.join(map(str, COUNTS))} |")
        with spanwise.simulate(card) as rig:
            for title, layer in LAYERS.items():
                print(f"| {title} | {' | '.join(f'{ratio(rig, *layer, count):.2f}' for count in COUNTS)} |", flush=True)
