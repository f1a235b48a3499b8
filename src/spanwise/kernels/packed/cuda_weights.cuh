// How packed weights become numbers, an octet of eight neighbours at a time. No code is converted as an integer: its
// bits are put into a float's, which a card does several times as fast.
//
// Macros: T, the type of inputs and results; CODE; and as in `Packing`, SCALE, GROUP, BLOCK_ROWS, ZEROS, MINS,
// SUPER and SUPER_GROUP. SUPER is `none` without super-scales. IQ4_WORDS has the bytes of layout.py's IQ4_VALUES.

#include "../instructions.cuh"

enum Code { UINT4, UINT5, UINT6, INT8, FP8, FP4, IQ4, FULL_SIZE };
constexpr int BITS = CODE == FULL_SIZE ? 8 * sizeof(T) : CODE == INT8 || CODE == FP8 ? 8 : 4;  // in the plane `codes`
constexpr int HIGH_BITS = CODE == UINT5 ? 1 : CODE == UINT6 ? 2 : 0;
constexpr bool IS_UNSIGNED = CODE == UINT4 || HIGH_BITS, IS_BYTE = CODE == INT8 || CODE == IQ4;
using Octet = Vector<u32, BITS / 4>;
using Bytes = Vector<u32, 2>;
using Floats = Vector<float, 8>;
using Pairs = Vector<u32, 4>;  // eight 16-bit floats, with numbers i and i + 4 in pair i

struct none {};
struct e4m3 {
    i8 bits;
};

template <class Stored>
constexpr bool IS_STORED = true;
template <>
constexpr bool IS_STORED<none> = false;

INLINE float factor_of(none) { return 1; }
INLINE float factor_of(u8 exponent) { return __uint_as_float(u32(exponent) << 23); }
INLINE float factor_of(e4m3 scale) { return __uint_as_float(u32(scale.bits) << 20 & 0x87f00000) * 0x1p120f; }

template <class Stored>
INLINE float factor_of(Stored scale) {
    return float(scale);
}

// A scale, with its min if there are mins, as the one word that loads them.
template <class Stored>
struct Factors {
    typename Words<sizeof(Stored) * (1 + MINS)>::Type word;
    INLINE float operator[](int index) const { return factor_of(bit_cast<Vector<Stored, 1 + MINS>>(word)[index]); }
};

// What some columns have beside their codes. It stays as stored until it is used, so that nothing waits for its loads.
struct Group {
    Factors<SCALE> own;
    Factors<SUPER> super;
    int zero;  // with mins, the middle of the codes
    u32 high;

    INLINE float scale() const { return own[0] * super[0]; }
    INLINE float minimum() const { return MINS ? own[MINS] * super[MINS] : 0; }

    // With the high bits of one octet, by its number in the row, at the bottom of their nibbles.
    INLINE Group of_octet(int number) const { return {own, super, zero, high >> number * HIGH_BITS % 4}; }
};

// The number of a column's span in its row. A span of 0 is the whole row.
template <u32 SPAN>
INLINE u32 span_of(u32 column) {
    return SPAN ? column / (SPAN ? SPAN : 1) : 0;
}

// The planes beside the codes, of one matrix of a stack.
struct Groups {
    const Factors<SCALE>* scales;
    const i8* zeros;
    const u32* high;
    const Factors<SUPER>* super_scales;
    u32 in_row, high_in_row, supers_in_row;

    INLINE Groups(const void* scales, const i8* zeros, const u32* high, const void* super_scales, int matrix, int rows,
                  int columns) {
        in_row = span_of<GROUP>(columns - 1) + 1, supers_in_row = span_of<SUPER_GROUP>(columns - 1) + 1;
        high_in_row = columns / 32 * HIGH_BITS;
        i64 first = i64(matrix) * ceil_div(rows, BLOCK_ROWS);
        this->scales = static_cast<const Factors<SCALE>*>(scales) + first * in_row;
        this->zeros = zeros + first * in_row;
        this->high = high + first * high_in_row;
        this->super_scales = static_cast<const Factors<SUPER>*>(super_scales) + first * supers_in_row;
    }

    INLINE Group at(u32 row, u32 column) const {
        if (CODE == FULL_SIZE) return {};
        u32 block = row / BLOCK_ROWS, index = block * in_row + span_of<GROUP>(column);
        Group group = {scales[index], {}, ZEROS ? zeros[index] : IS_UNSIGNED ? 8 << HIGH_BITS : 0};
        if (IS_STORED<SUPER>) group.super = super_scales[block * supers_in_row + span_of<SUPER_GROUP>(column)];
        if (HIGH_BITS) group.high = high[row * high_in_row + column / 16 * HIGH_BITS / 2];
        return group;
    }

    // For both halves of 32 columns, with no more loads than they need.
    INLINE void halves_at(u32 row, u32 column, Group* halves) const {
        halves[0] = halves[1] = at(row, column);
        Group second = at(row, column + 16);
        if (GROUP == 16) halves[1].own = (scales + (row / BLOCK_ROWS * in_row + column / 16))[1];
        else if (GROUP % 32) halves[1].own = second.own;
        if (GROUP % 32) halves[1].zero = second.zero;
        if (HIGH_BITS == 2) {
            Vector<u32, 2> words = load<2>(high + (row * high_in_row + column / 16));
            halves[0].high = words[0], halves[1].high = words[1];
        }
    }
};

// Whole codes of 5 or 6 bits: those of the even columns, and those of the odd ones.
INLINE Bytes with_high_bits(u32 low, u32 high) {
    constexpr u32 LOW = 0x0f0f0f0f, HIGH = 0x10101010 * ((1 << HIGH_BITS) - 1);
    return {masked_xor(low, LOW, high << 4 & HIGH), masked_xor(low >> 4, LOW, high & HIGH)};
}

// Signed bytes, in the columns' order. Four of IQ4's are looked up at once in each half of the table, and then chosen.
INLINE Bytes signed_bytes(const Octet& codes) {
    if (CODE != IQ4) return {codes[0], codes[BITS / 4 - 1]};
    constexpr u32 TABLE[] = {IQ4_WORDS};
    u32 index = codes[0] & 0x77777777, choice = masked_xor(codes[0] >> 1, 0x44444444, 0x32103210);
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < 2; i++, index >>= 16, choice >>= 16)
        bytes[i] = pick_bytes(pick_bytes(TABLE[0], TABLE[1], index), pick_bytes(TABLE[2], TABLE[3], index), choice);
    return bytes;
}

INLINE u32 shifted_left(u32 word, int places) { return places < 0 ? word >> -places : word << places; }

template <class Full = T>  // as a template, it compiles only the branch for CODE
INLINE Floats to_floats(const Octet& codes, Group group) {
    float scale = group.scale(), minimum = group.minimum();
    auto weight = [&](u32 bits, float from) {  // the bits are those of `from` plus the code
        float code = __uint_as_float(bits);
        if (!MINS) return fmaf(code, scale, -(from + group.zero) * scale);
        // In one step, the min would lose its last eight bits. Only a float32 has those.
        return sizeof(T) == 4 ? fmaf(code - from, scale, -minimum) : fmaf(code, scale, fmaf(-from, scale, -minimum));
    };
    Bytes bytes = HIGH_BITS ? with_high_bits(codes[0], group.high) : signed_bytes(codes);
    Floats weights;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        u32 word = codes[i * BITS / 32];
        int place = i * BITS % 32;
        if constexpr (CODE == FULL_SIZE) {
            weights[i] = float(bit_cast<Vector<Full, 32 / BITS>>(word)[place / BITS]);
        } else if constexpr (HIGH_BITS > 0) {
            weights[i] = weight(__byte_perm(bytes[i % 2], __float_as_uint(128), 0x7044 + 0x100 * (i / 2)), 128);
        } else if constexpr (CODE == UINT4 || IS_BYTE) {
            // With its byte at the top of the mantissa, a code counts in ones from 256, or the upper of two from 16.
            if (IS_BYTE) word = bytes[i / 4], place = i % 4 * 8;
            float from = IS_BYTE ? 256 + 128 : place % 8 ? 16 : 256;
            u32 mask = (IS_BYTE ? 0xff : 0xf) << (15 + place % 8);
            weights[i] = weight(masked_xor(shifted_left(word, 15 - place / 8 * 8), mask, __float_as_uint(from)), from);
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
// much larger, so that a small scale keeps its precision. With mins, codes count from their middle, whose weight is
// worked out in float32: a rounded scale and a rounded min would cancel, and leave their errors.
INLINE Pairs to_halves(const Octet& codes, Group group) {
    constexpr float SMALLER = IS_UNSIGNED ? 8 << HIGH_BITS : IS_BYTE ? 128 : CODE == FP8 ? 256 : 4;
    constexpr u32 SIGNS = 0x80008000, NOTHING = SIGNS;  // adding -0 changes no number
    constexpr u32 UNIT = 0x10001 * (IS_UNSIGNED ? 0x3000 - 0x400 * HIGH_BITS : IS_BYTE ? 0x2000 : 0x6c00);
    u32 scale = both_halves(group.scale() * SMALLER);  // UNIT is 1 / SMALLER, and for FP4 2^14 times that
    u32 middle = MINS ? both_halves(fmaf(group.zero, group.scale(), -group.minimum())) : NOTHING;
    Bytes bytes = HIGH_BITS ? with_high_bits(codes[0], group.high) : signed_bytes(codes);
    Pairs weights;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 values;
        if constexpr (IS_UNSIGNED || IS_BYTE) {
            // At the bottom of the mantissa, a code counts in ones from 1024, or the upper of two from 64.
            bool is_upper = CODE == UINT4 && i % 2;
            u32 from = IS_BYTE ? 0x6480 : is_upper ? 0x5400 : 0x6400;
            u32 mask = IS_BYTE ? 0xff : is_upper ? 0xf0 : 0x0f;
            u32 both = IS_BYTE ? __byte_perm(bytes[0], bytes[1], 0x0400 + 0x0101 * i) : codes[0] >> i / 2 * 8;
            float offset = IS_BYTE ? 1024 + 128 : is_upper ? 64 : 1024;
            values = HIGH_BITS ? __byte_perm(bytes[i % 2], from, 0x5250 + 0x0101 * (i / 2))
                               : masked_xor(both, mask * 0x10001, from * 0x10001);
            values = fma_halves(values, UNIT, both_halves(-(offset + group.zero) / SMALLER));
        } else if constexpr (CODE == FP8) {
            u32 both = __byte_perm(bytes[0], bytes[1], 0x4000 + 0x1010 * i);
            values = masked_xor(both, SIGNS, both >> 1 & 0x3f803f80);
        } else {
            u32 both = codes[0] << (12 - 4 * i);
            values = fma_halves(masked_xor(both, SIGNS, both >> 3 & 0x0e000e00), UNIT, NOTHING);
        }
        weights[i] = fma_halves(values, scale, middle);
    }
    return weights;
}
