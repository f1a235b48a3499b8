"""Random packed matrices of every kind, and what they mean."""

import torch

from spanwise.kernels.packed.layout import IQ4_VALUES, Packing

PACKINGS = {
    "4bit": Packing("uint4", 32),
    "act-order": Packing("uint4", 128, torch.float16, zeros=True, reordered=True),
    "8bit": Packing("int8"),
    "8bit-groups": Packing("int8", 64, torch.float16, zeros=True),
    "fp8-blocks": Packing("fp8", 48, torch.float32, block_rows=48),
    "mxfp4": Packing("fp4", 32, torch.uint8),
}
_K = {"scale_dtype": torch.int8, "super_dtype": torch.float16, "super_group": 256}
# GGUF's types, and NVFP4. Their columns are a multiple of the super-group, or else of 32.
GGUF_PACKINGS = {
    "Q4_K": Packing("uint4", 32, mins=True, **_K),
    "Q5_K": Packing("uint5", 32, mins=True, **_K),
    "Q6_K": Packing("uint6", 16, **_K),
    "IQ4_XS": Packing("iq4", 32, **_K),
    "Q8_0": Packing("int8", 32, torch.float16),
    "Q4_0": Packing("uint4", 32, torch.float16),
    "Q4_1": Packing("uint4", 32, torch.float16, mins=True),
    "Q5_0": Packing("uint5", 32, torch.float16),
    "Q5_1": Packing("uint5", 32, torch.float16, mins=True),
    "IQ4_NL": Packing("iq4", 32, torch.float16),
    "NVFP4": Packing("fp4", 16, torch.float8_e4m3fn, super_dtype=torch.float32),
}
ALL_PACKINGS = PACKINGS | GGUF_PACKINGS
_FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def random_packed(packing, shape):
    torch.manual_seed(0)
    matrix = packing.empty(shape, torch.device("cpu"))
    matrix.codes.random_(256)
    if packing.code == "fp8":
        matrix.codes[matrix.codes & 127 == 127] = 0  # NaN
    size = 1e-3 if packing.bits == 8 or packing.code == "iq4" else 1e-2 / 2**packing.high_bits
    if packing.scale_dtype == torch.uint8:
        matrix.scales.random_(118, 122)
    elif packing.super_dtype:  # as in real files, many super-scales are below float16's normal numbers
        is_fp8 = packing.scale_dtype == torch.float8_e4m3fn
        matrix.scales.random_(*((0, 127) if is_fp8 else (0, 64) if packing.mins else (-128, 128)))
        matrix.super_scales.uniform_(-1, 1).mul_(size / 64)
    else:
        matrix.scales.uniform_(-1, 1).mul_(size)
    if packing.high_bits:
        matrix.high.random_(256)
    if packing.zeros:
        matrix.zeros.random_(*((0, 16) if packing.bits == 4 else (-128, 128)))
    if packing.reordered:
        matrix.order.copy_(torch.rand(matrix.order.shape).argsort())
    return matrix


def stored_bytes(matrix):
    return sum(plane.nbytes for plane in matrix.planes if plane is not None)


def ragged_width(packing, columns):
    """The most columns up to these that the packing can have."""
    unit = packing.super_group or (32 if packing in GGUF_PACKINGS.values() else 1)
    return columns // unit * unit


def by_definition(matrix):
    """The weights in float32, each looked up by itself."""
    packing = matrix.packing
    rows, columns = torch.arange(matrix.rows)[:, None], torch.arange(matrix.columns)
    data = matrix.codes[..., columns * packing.bits // 8]
    nibbles = data.long() >> 4 * (columns % 2) & 15
    if bits := packing.high_bits:
        word, served = columns // 8 // (4 // bits), columns // 8 % (4 // bits)
        above = matrix.high[..., 4 * word + columns % 8 // 2].long() >> 4 * (columns % 2) + bits * served
        above = 16 * (above % 2**bits)
    unsigned = nibbles + (above if bits else 0) - (0 if packing.zeros or packing.mins else 8 << bits)
    values = {
        **dict.fromkeys(("uint4", "uint5", "uint6"), unsigned),
        "iq4": torch.tensor(IQ4_VALUES)[nibbles],
        "int8": data.view(torch.int8),
        "fp8": data.view(torch.float8_e4m3fn),
        "fp4": torch.tensor([*_FP4, *(-value for value in _FP4)])[nibbles],
    }[packing.code].float()

    def factor(place):
        """The scale, or the min after it."""
        each = 1 + packing.mins
        own = matrix.scales[..., rows // packing.block_rows, columns // matrix.group * each + place]
        if own.dtype == torch.uint8:
            own = 2 ** (own.float() - 127) if packing.scale_dtype == torch.uint8 else own.view(torch.float8_e4m3fn)
        if not packing.super_dtype:
            return own.float()
        groups = columns // (packing.super_group or matrix.columns)
        return own.float() * matrix.super_scales[..., rows, groups * each + place].float()

    zeros = matrix.zeros[..., rows // packing.block_rows, columns // matrix.group] if packing.zeros else 0
    weights = (values - zeros) * factor(0) - (factor(1) if packing.mins else 0)
    if not packing.reordered:
        return weights
    return torch.empty_like(weights).scatter_(-1, matrix.order.long()[..., None, :].expand_as(weights), weights)
