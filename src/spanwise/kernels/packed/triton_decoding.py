"""How the Triton kernel turns codes into numbers, and finds their scales. A new packing changes only this file.

Codes become floats by having bits set or looked up, since a GPU converts integers at a fraction of its full rate.
"""

import triton
import triton.language as tl

# These take four bytes in $4, and give each byte's two codes as a pair of 16-bit floats, in $0 to $3.
_OPERANDS = tl.constexpr("=r,=r,=r,=r,r")


def _uint4_ptx(magic: int) -> str:
    """A code goes into the last bits of `magic`, a float whose last bit is worth one."""
    pairs = (
        f"prmt.b32 pair, $4, high, {0x4400 + 0x1111 * byte}; lop3.b32 ${byte}, pair, 0xF000F, {magic * 0x10001}, 0xEA;"
        for byte in range(4)
    )
    return f"{{ .reg .b32 high, pair; shr.b32 high, $4, 4; {' '.join(pairs)} }}"


def _fp4_ptx(*magnitudes: int) -> str:
    """`prmt` looks four codes up at once in a table of eight bytes: one for the floats' low bytes, one for the high."""
    tables = (bytes(bits >> shift & 255 for bits in magnitudes) for shift in (0, 8))
    low, high = ([int.from_bytes(table[start : start + 4], "little") for start in (0, 4)] for table in tables)
    # A constant would be copied to a register for each look-up. So `ones` is made from what only a thread knows.
    start = (
        ".reg .b32 ones, lows, highs, index, even, low, high, signs; mov.b32 ones, %lanemask_ge; "
        f"shr.s32 ones, ones, 31; and.b32 lows, ones, {low[0]}; and.b32 highs, ones, {high[0]}; "
        "and.b32 index, $4, 0x77777777; shl.b32 even, $4, 4;"
    )
    halves = (
        f"prmt.b32 low, lows, {low[1]}, index; prmt.b32 high, highs, {high[1]}, index; shr.b32 index, index, 16; "
        f"prmt.b32 signs, even, $4, {0x5140 + 0x2222 * half}; lop3.b32 high, signs, 0x80808080, high, 0xEA; "
        f"prmt.b32 ${2 * half}, low, high, 0x5140; prmt.b32 ${2 * half + 1}, low, high, 0x7362;"
        for half in range(2)
    )
    return f"{{ {start} {' '.join(halves)} }}"


_UINT4_AS_FLOAT16 = tl.constexpr(_uint4_ptx(0x6400))  # 1024 + code
_UINT4_AS_BFLOAT16 = tl.constexpr(_uint4_ptx(0x4300))  # 128 + code
_FP4_AS_FLOAT16 = tl.constexpr(_fp4_ptx(0, 0x3800, 0x3C00, 0x3E00, 0x4000, 0x4200, 0x4400, 0x4600))
_FP4_AS_BFLOAT16 = tl.constexpr(_fp4_ptx(0, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0))
_FMA_FLOAT16, _FMA_BFLOAT16 = (tl.constexpr(f"fma.rn.{kind}x2 $0, $1, $2, $3;") for kind in ("f16", "bf16"))


@triton.jit
def load_groups(scales, zeros, groups):  # type: ignore[no-untyped-def]
    """What is stored for these groups, as `decode` takes it."""
    stored = (tl.load(scales + groups),)
    if zeros is not None:
        stored += (tl.load(zeros + groups),)  # type: ignore[assignment]
    return stored


@triton.jit  # type: ignore[untyped-decorator]
def decode(data, stored, CODE: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile's bytes as weights of (rows, runs, columns of a run). `stored` has a group for each run of each row."""
    # With 4 bits, two weights share each instruction. 8 bits have time to spare, and scales that 16 bits would spoil.
    WORKING: tl.constexpr = DTYPE if CODE == "uint4" or CODE == "fp4" else tl.float32
    values, offset = _values(data, CODE, tl.bfloat16 == WORKING)
    scale = stored[0]
    values = tl.reshape(values.to(WORKING), (scale.shape[0], scale.shape[1], values.numel // scale.numel))
    if CODE == "uint4" or CODE == "int8":
        zero = stored[1].to(tl.float32) if len(stored) > 1 else tl.full(scale.shape, 8 * (CODE == "uint4"), tl.float32)
        values = _fma(values, _constant(1.0, WORKING), (-offset - zero).to(WORKING)[:, :, None])
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if CODE == "fp8":
        scale = scale.to(tl.float32) * 256.0
    if scale.dtype != WORKING:
        scale = scale.to(tl.float32).to(WORKING)
    return _fma(values, scale[:, :, None], _constant(0.0, WORKING)).to(DTYPE)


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
def _values(data, CODE: tl.constexpr, AS_BFLOAT16: tl.constexpr):  # type: ignore[no-untyped-def]
    """The codes as 16-bit floats, and by how much those are too large. fp8's are 256 times too small."""
    offset = 0.0
    if CODE == "int8":
        values, offset = (data.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True), 1024.0 + 128
    elif CODE == "fp8":
        values = (data.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
    elif CODE == "fp4":
        values = _pairs(data, _FP4_AS_BFLOAT16 if AS_BFLOAT16 else _FP4_AS_FLOAT16, AS_BFLOAT16)
    else:
        values = _pairs(data, _UINT4_AS_BFLOAT16 if AS_BFLOAT16 else _UINT4_AS_FLOAT16, AS_BFLOAT16)
        offset = 128.0 if AS_BFLOAT16 else 1024.0
    return values, offset


@triton.jit  # type: ignore[untyped-decorator]
def _pairs(data, PTX: tl.constexpr, AS_BFLOAT16: tl.constexpr):  # type: ignore[no-untyped-def]
    pairs = tl.inline_asm_elementwise(PTX, _OPERANDS, [data], tl.int32, is_pure=True, pack=4)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(tl.bfloat16 if AS_BFLOAT16 else tl.float16, bitcast=True)
