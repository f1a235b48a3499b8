"""How the Triton kernel turns codes into numbers, and finds their scales. A new packing changes only this file.

Codes become floats by having bits set or looked up, since a GPU converts integers at a fraction of its full rate.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from spanwise.kernels.packed.layout import IQ4_VALUES

# The PTX below takes four bytes in $4, and gives each byte's two codes as a pair of 16-bit floats, in $0 to $3.
_OPERANDS = tl.constexpr("=r,=r,=r,=r,r")
_WITH_HIGH_BITS = tl.constexpr("=r,=r,=r,=r,r,r")  # those are in $5, at the bottom of its nibbles
# A constant would be copied to a register for each look-up. So `ones` is made from what only a thread knows.
_ONES = ".reg .b32 ones; mov.b32 ones, %lanemask_ge; shr.s32 ones, ones, 31;"
_IQ4_UNIT = tl.constexpr(128.0)  # its values are made that much smaller, so that a small scale keeps its precision


def _unsigned_ptx(bits: int, magic: int) -> str:
    """A code goes into the last bits of `magic`, a float whose last bit is worth one."""
    mask, magic = (2**bits - 1) * 0x10001, magic * 0x10001
    start, even = ".reg .b32 even, odd, pair; shr.b32 odd, $4, 4;", "$4"
    if bits > 4:
        start += " shl.b32 even, $5, 4; lop3.b32 even, $4, even, 0x0F0F0F0F, 0xE4;"
        start, even = f"{start} lop3.b32 odd, odd, $5, 0x0F0F0F0F, 0xE4;", "even"
    pairs = (
        f"prmt.b32 pair, {even}, odd, {0x4400 + 0x1111 * byte}; lop3.b32 ${byte}, pair, {mask}, {magic}, 0xEA;"
        for byte in range(4)
    )
    return f"{{ {start} {' '.join(pairs)} }}"


def _tables(values: Sequence[float], dtype: torch.dtype) -> list[list[int]]:
    """The low bytes of these 16-bit floats, and their high bytes, four to a word."""
    as_bytes = torch.tensor(values, dtype=dtype, device="cpu").view(torch.uint8).view(-1, 2)
    return as_bytes.T.contiguous().view(torch.uint32).tolist()


def _fp4_ptx(dtype: torch.dtype) -> str:
    """`prmt` looks four codes up at once in a table of eight bytes: one for the floats' low bytes, one for the high."""
    low, high = _tables((0, 0.5, 1, 1.5, 2, 3, 4, 6), dtype)
    start = (
        f"{_ONES} .reg .b32 lows, highs, index, even, low, high, signs; and.b32 lows, ones, {low[0]}; "
        f"and.b32 highs, ones, {high[0]}; and.b32 index, $4, 0x77777777; shl.b32 even, $4, 4;"
    )
    halves = (
        f"prmt.b32 low, lows, {low[1]}, index; prmt.b32 high, highs, {high[1]}, index; shr.b32 index, index, 16; "
        f"prmt.b32 signs, even, $4, {0x5140 + 0x2222 * half}; lop3.b32 high, signs, 0x80808080, high, 0xEA; "
        f"prmt.b32 ${2 * half}, low, high, 0x5140; prmt.b32 ${2 * half + 1}, low, high, 0x7362;"
        for half in range(2)
    )
    return f"{{ {start} {' '.join(halves)} }}"


def _iq4_ptx(dtype: torch.dtype) -> str:
    """The same in both halves of a table of 16. A code's top bit then chooses between them."""
    low, high = _tables([value / _IQ4_UNIT.value for value in IQ4_VALUES], dtype)
    start = (
        f"{_ONES} .reg .b32 index, choice, first, second, low, high; and.b32 index, $4, 0x77777777; "
        "shr.b32 choice, $4, 1; lop3.b32 choice, choice, 0x44444444, 0x32103210, 0xEA;"
    )
    look_up = " ".join(
        f"and.b32 first, ones, {words[0]}; prmt.b32 first, first, {words[1]}, index; "
        f"and.b32 second, ones, {words[2]}; prmt.b32 second, second, {words[3]}, index; "
        f"prmt.b32 {name}, first, second, choice;"
        for name, words in (("low", low), ("high", high))
    )
    halves = (
        f"{look_up} shr.b32 index, index, 16; shr.b32 choice, choice, 16; "
        f"prmt.b32 ${2 * half}, low, high, 0x5140; prmt.b32 ${2 * half + 1}, low, high, 0x7362;"
        for half in range(2)
    )
    return f"{{ {start} {' '.join(halves)} }}"


# Each in float16 and in bfloat16. Unsigned codes count from 1024 and from 128.
_UINT4, _UINT5, _UINT6 = (
    tl.constexpr((_unsigned_ptx(bits, 0x6400), _unsigned_ptx(bits, 0x4300))) for bits in (4, 5, 6)
)
_FP4, _IQ4 = (tl.constexpr((ptx(torch.float16), ptx(torch.bfloat16))) for ptx in (_fp4_ptx, _iq4_ptx))
_FMA_FLOAT16, _FMA_BFLOAT16 = (tl.constexpr(f"fma.rn.{kind}x2 $0, $1, $2, $3;") for kind in ("f16", "bf16"))


@triton.jit  # type: ignore[untyped-decorator]
def load_runs(  # type: ignore[no-untyped-def]
    scales,
    zeros,
    high,
    super_scales,
    blocks,
    firsts,
    columns,
    RUN: tl.constexpr,
    GROUP: tl.constexpr,
    SUPER_GROUP: tl.constexpr,
    MINS: tl.constexpr,
    HIGH_BITS: tl.constexpr,
):
    """What each plane has for the runs that begin at the columns `firsts` of these blocks of rows, for `decode`."""
    GROUPS: tl.constexpr = 2 if 2 * GROUP == RUN else 1
    words = high.to(tl.pointer_type(tl.uint32)) if HIGH_BITS else scales
    firsts = tl.minimum(firsts, columns - 1)  # past a row's end, its last run stands in
    return (
        _load(scales, blocks, firsts, columns, GROUPS * GROUP, GROUPS * (1 + MINS)),
        _load(zeros, blocks, firsts, columns, GROUP, 1 if zeros is not None else 0),
        _load(words, blocks, firsts, columns, RUN, HIGH_BITS),
        _load(super_scales, blocks, firsts, columns, SUPER_GROUP, 1 + MINS if super_scales is not None else 0),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _load(plane, blocks, firsts, columns, SPAN: tl.constexpr, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """From a plane that has COUNT numbers for each SPAN columns, or for a whole row. Each is a tensor of its own."""
    starts = blocks * tl.cdiv(columns, SPAN) if SPAN else blocks
    spans = (firsts.to(tl.uint32) // SPAN).to(tl.int32) if SPAN else tl.zeros_like(firsts)
    numbers = ()
    if COUNT == 2:  # in one load
        STORED: tl.constexpr = plane.dtype.element_ty
        BITS: tl.constexpr = STORED.primitive_bitwidth
        HALF: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32
        WHOLE: tl.constexpr = tl.uint16 if BITS == 8 else tl.uint32 if BITS == 16 else tl.uint64
        both = tl.load(plane.to(tl.pointer_type(WHOLE)) + starts + spans)
        low, high = both.to(HALF).to(STORED, bitcast=True), (both >> BITS).to(HALF).to(STORED, bitcast=True)
        numbers = low, high  # type: ignore[assignment]
    else:
        for number in tl.static_range(COUNT):
            numbers += (tl.load(plane + starts * COUNT + spans * COUNT + number),)  # type: ignore[assignment]
    return numbers


@triton.jit  # type: ignore[untyped-decorator]
def decode(  # type: ignore[no-untyped-def]
    data, stored, CODE: tl.constexpr, MINS: tl.constexpr, HAS_FP8_SCALES: tl.constexpr, DTYPE: tl.constexpr
):
    """A tile's bytes as weights of (rows, parts, columns of a part), where the columns of a part share a scale."""
    scales, zeros, high, super_scales = stored
    # With 4 bits, two weights share each instruction. 8 bits have time to spare, and scales that 16 bits would spoil.
    WORKING: tl.constexpr = tl.float32 if CODE == "int8" or CODE == "fp8" else DTYPE
    MIDDLE: tl.constexpr = 8 if CODE == "uint4" else 8 << len(high) if len(high) else 0
    # Codes are made smaller and the scale larger, where it would fall below float16's normal numbers.
    UNIT: tl.constexpr = MIDDLE if MIDDLE and len(super_scales) and tl.float16 == WORKING else 1
    values, offset = _values(data, high, CODE, tl.bfloat16 == WORKING)
    scale = _factors(scales, super_scales, 0, MINS, HAS_FP8_SCALES)
    values = tl.reshape(values.to(WORKING), (scale.shape[0], scale.shape[1], values.numel // scale.numel))
    if MIDDLE or CODE == "int8":
        zero = zeros[0].to(tl.float32) if len(zeros) else tl.full(scale.shape, MIDDLE, tl.float32)
        values = _fma(values, _constant(1 / UNIT, WORKING), ((-offset - zero) * (1 / UNIT)).to(WORKING)[:, :, None])
    # With mins too, codes count from their middle. A rounded scale and min would cancel, and leave their errors.
    if MINS:
        mins = _factors(scales, super_scales, 1, MINS, HAS_FP8_SCALES).to(tl.float32)
        middle = (scale.to(tl.float32) * MIDDLE - mins).to(WORKING)[:, :, None]
    else:
        middle = _constant(0.0, WORKING)
    LARGER: tl.constexpr = 256 if CODE == "fp8" else _IQ4_UNIT if CODE == "iq4" else UNIT
    if LARGER > 1:
        scale = scale.to(tl.float32) * LARGER
    if scale.dtype != WORKING:
        scale = scale.to(tl.float32).to(WORKING)
    return _fma(values, scale[:, :, None], middle).to(DTYPE)


@triton.jit  # type: ignore[untyped-decorator]
def _factors(  # type: ignore[no-untyped-def]
    scales, super_scales, PLACE: tl.constexpr, MINS: tl.constexpr, ARE_FP8: tl.constexpr
):
    """The scales of each run's groups as floats, or at PLACE 1 their mins."""
    factors = _factor(scales[PLACE], super_scales, PLACE, ARE_FP8)
    if len(scales) > 1 + MINS:
        factors = tl.interleave(factors, _factor(scales[1 + MINS + PLACE], super_scales, PLACE, ARE_FP8))
    return factors


@triton.jit  # type: ignore[untyped-decorator]
def _factor(stored, super_scales, PLACE: tl.constexpr, IS_FP8: tl.constexpr):  # type: ignore[no-untyped-def]
    if IS_FP8:
        stored = _from_fp8(stored).to(tl.float32) * 256.0
    elif stored.dtype == tl.uint8:
        stored = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if len(super_scales):
        stored = stored.to(tl.float32) * super_scales[PLACE].to(tl.float32)
    return stored


@triton.jit  # type: ignore[untyped-decorator]
def _constant(value, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.full((1, 1, 1), value, tl.float32).to(DTYPE)


@triton.jit
def _fma(values, factor, addend):  # type: ignore[no-untyped-def]
    """Left to itself, the compiler may pair 16-bit floats from different registers, and shuffle them there and back."""
    if values.dtype == tl.float32:
        result = tl.fma(values, factor, addend)
    else:
        PTX: tl.constexpr = _FMA_FLOAT16 if values.dtype == tl.float16 else _FMA_BFLOAT16
        result = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [values, factor, addend], values.dtype, True, pack=2)
    return result


@triton.jit  # type: ignore[untyped-decorator]
def _values(data, high, CODE: tl.constexpr, AS_BFLOAT16: tl.constexpr):  # type: ignore[no-untyped-def]
    """The codes as 16-bit floats, and by how much integers are too large. fp8's and iq4's are too small."""
    offset = 128.0 if AS_BFLOAT16 else 1024.0
    if CODE == "int8":
        values, offset = (data.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True), 1024.0 + 128
    elif CODE == "fp8":
        values = _from_fp8(data)
    else:
        WHICH: tl.constexpr = 1 if AS_BFLOAT16 else 0
        if len(high):
            WIDE: tl.constexpr = _UINT5[WHICH] if CODE == "uint5" else _UINT6[WHICH]
            pairs = tl.inline_asm_elementwise(WIDE, _WITH_HIGH_BITS, [data, _above(data, high)], tl.int32, True, 4)
        else:
            PTX: tl.constexpr = _FP4[WHICH] if CODE == "fp4" else _IQ4[WHICH] if CODE == "iq4" else _UINT4[WHICH]
            pairs = tl.inline_asm_elementwise(PTX, _OPERANDS, [data], tl.int32, is_pure=True, pack=4)
        halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = halves.to(tl.bfloat16 if AS_BFLOAT16 else tl.float16, bitcast=True)
    return values, offset


@triton.jit
def _from_fp8(data):  # type: ignore[no-untyped-def]
    """E4M3 as float16, 256 times too small."""
    return (data.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)


@triton.jit
def _above(data, high):  # type: ignore[no-untyped-def]
    """For each byte of codes, a byte with their high bits at the bottom of its nibbles."""
    words = high[0] if len(high) == 1 else tl.interleave(high[0], high[1])
    places = (tl.arange(0, 4 // len(high)) * len(high)).to(tl.uint32)[None, None, :]
    # With this shift hidden, the compiler sees that the next one's bytes make up the same word again.
    shifted = tl.inline_asm_elementwise(
        "shr.b32 $0, $1, $2;", "=r,r,r", [words[:, :, None], places], tl.uint32, True, 1
    )
    octets = shifted[:, :, :, None] >> (tl.arange(0, 4) * 8).to(tl.uint32)[None, None, None, :]
    return tl.reshape(octets.to(tl.uint8), data.shape)
