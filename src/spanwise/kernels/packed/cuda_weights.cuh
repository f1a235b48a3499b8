// How packed weights become numbers, an octet of eight neighbours at a time. No code is converted as an integer: its
// bits are put into a float's, which a card does several times as fast.
//
// Macros: T, the type of inputs and results; CODE; and as in `Packing`, SCALE, GROUP, BLOCK_ROWS and ZEROS.

#include "../instructions.cuh"

enum Code { UINT4, INT8, FP8, FP4, FULL_SIZE };
constexpr int BITS = CODE == FULL_SIZE ? 8 * sizeof(T) : CODE == UINT4 || CODE == FP4 ? 4 : 8;
using Octet = Vector<u32, BITS / 4>;
using Floats = Vector<float, 8>;
using Pairs = Vector<u32, 4>;  // eight 16-bit floats, with numbers i and i + 4 in pair i

// A group's scale and zero point. They stay as stored until they are used, so that nothing waits for their loads.
struct Group {
    SCALE scale;
    int zero;
};

// The groups of one matrix of a stack.
struct Groups {
    const SCALE* scales;
    const i8* zeros;
    u32 in_row;

    INLINE Groups(const SCALE* all_scales, const i8* all_zeros, int matrix, int rows, int columns) {
        in_row = GROUP ? ceil_div(columns, max(GROUP, 1)) : 1;
        i64 first = i64(matrix) * ceil_div(rows, BLOCK_ROWS) * in_row;
        scales = all_scales + first, zeros = all_zeros + first;
    }

    INLINE Group at(u32 row, u32 column) const {
        if (CODE == FULL_SIZE) return {};
        u32 index = row / BLOCK_ROWS * in_row + (GROUP ? column / max(GROUP, 1) : 0);
        return {scales[index], ZEROS ? zeros[index] : CODE == UINT4 ? 8 : 0};
    }
};

INLINE float scale_of(u8 exponent) { return __uint_as_float(u32(exponent) << 23); }

template <class Stored>
INLINE float scale_of(Stored scale) {
    return float(scale);
}

INLINE u32 shifted_left(u32 word, int places) { return places < 0 ? word >> -places : word << places; }

template <class Full = T>  // as a template, it compiles only the branch for CODE
INLINE Floats to_floats(const Octet& codes, Group group) {
    float scale = scale_of(group.scale);
    Floats weights;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        u32 word = codes[i * BITS / 32];
        int place = i * BITS % 32;
        if constexpr (CODE == FULL_SIZE) {
            weights[i] = float(bit_cast<Vector<Full, 32 / BITS>>(word)[place / BITS]);
        } else if constexpr (CODE == UINT4 || CODE == INT8) {
            // With its byte at the top of the mantissa, a code counts in ones from 256, or the upper of two from 16.
            bool is_upper = place % 8;
            float from = CODE == INT8 ? 256 + 128 : is_upper ? 16 : 256;
            u32 mask = ((1 << BITS) - 1) << (15 + place % 8);
            u32 bits = masked_xor(shifted_left(word, 15 - place / 8 * 8), mask, __float_as_uint(from));
            weights[i] = fmaf(__uint_as_float(bits), scale, -(from + group.zero) * scale);
        } else {
            // The sign stays on top, and the exponent goes to the low end of float32's, whose bias is larger.
            int on_top = word << (32 - BITS - place);
            u32 bits = CODE == FP8 ? on_top >> 4 & 0x87f00000 : on_top >> 6 & 0x81c00000;
            weights[i] = __uint_as_float(bits) * (CODE == FP8 ? 0x1p120f : 0x1p126f) * scale;
        }
    }
    return weights;
}

INLINE u32 both_halves(float value) { return float_to_half(value) * 0x10001u; }

INLINE Pairs interleaved(const Vector<u32, 4>& in_order) {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = __byte_perm(in_order[i / 2], in_order[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
    return pairs;
}

// The same as `to_floats`, in float16 and two at a time. Codes are made smaller by a power of two, and the scale that
// much larger, so that a small scale keeps its precision.
INLINE Pairs to_halves(const Octet& codes, Group group) {
    constexpr float SMALLER = CODE == UINT4 ? 8 : CODE == INT8 ? 128 : CODE == FP8 ? 256 : 4;
    constexpr u32 SIGNS = 0x80008000, NOTHING = SIGNS;  // adding -0 changes no number
    constexpr u32 UNIT = CODE == UINT4 ? 0x30003000 : CODE == INT8 ? 0x20002000 : 0x6c006c00;  // 1/8, 1/128, 2^14 / 4
    u32 scale = both_halves(scale_of(group.scale) * SMALLER), first = codes[0], last = codes[BITS / 4 - 1];
    Pairs weights;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 values;
        if constexpr (CODE == UINT4 || CODE == INT8) {
            // At the bottom of the mantissa, a code counts in ones from 1024, or the upper of two from 64.
            bool is_upper = CODE == UINT4 && i % 2;
            u32 from = CODE == INT8 ? 0x6480 : is_upper ? 0x5400 : 0x6400;
            u32 mask = CODE == INT8 ? 0xff : is_upper ? 0xf0 : 0x0f;
            u32 both = CODE == INT8 ? __byte_perm(first, last, 0x0400 + 0x0101 * i) : first >> i / 2 * 8;
            float offset = CODE == INT8 ? 1024 + 128 : is_upper ? 64 : 1024;
            values = masked_xor(both, mask * 0x10001, from * 0x10001);
            values = fma_halves(values, UNIT, both_halves(-(offset + group.zero) / SMALLER));
        } else if constexpr (CODE == FP8) {
            u32 both = __byte_perm(first, last, 0x4000 + 0x1010 * i);
            values = masked_xor(both, SIGNS, both >> 1 & 0x3f803f80);
        } else {
            u32 both = first << (12 - 4 * i);
            values = fma_halves(masked_xor(both, SIGNS, both >> 3 & 0x0e000e00), UNIT, NOTHING);
        }
        weights[i] = fma_halves(values, scale, NOTHING);
    }
    return weights;
}
