// Turns stored weights, and inputs, into the chunks of words that cpu_arithmetic.h multiplies.
#pragma once
#include "cpu_arithmetic.h"

enum {
    BITS = CODE == FULL_SIZE ? ((int)STORED == FLOAT32 ? 32 : 16) : CODE == INT8 || CODE == FP8 ? 8 : 4,
    PER_GROUP = 1 + MINS,  // numbers in the planes of scales
    SCALE_BYTES = (int)STORED >= EXPONENT ? 1 : (int)STORED == FLOAT32 ? 4 : 2,
    SIGN_SHIFT = !SIGNED_CODES || (WORD == BYTES && (int)BYTE_SUMS == SIGNED_WEIGHTS) ? 0 : 128,  // to make unsigned
    CODE_OF_ZERO = SIGNED_CODES ? SIGN_SHIFT : CODE == FP4 ? 12 : MINS ? 0 : 8 << HIGH_BITS,      // in `byte_codes`
    SCALE_SPAN = GROUP && GROUP < CHUNK ? GROUP : CHUNK,  // of a chunk's columns
};

// The planes of layout.py, or their part for one row. The codes of a full-size matrix are its weights.
typedef struct {
    const char *codes, *scales, *zeros, *high, *super_scales;
} Row;

// A matrix, or a stack of them.
typedef struct {
    Row planes;
    int64_t rows, columns, block_rows;
} Matrix;

INLINE int64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
INLINE int64_t bytes_of(int64_t columns) { return BITS == 4 ? columns >> 1 : columns * (BITS / 8); }
INLINE int64_t row_bytes(const Matrix *matrix) { return bytes_of(matrix->columns); }
INLINE int64_t groups_in(int64_t columns, int group) { return group ? ceil_div(columns, MAX(group, 1)) : 1; }
INLINE int64_t group_of(uint64_t column, int group) { return group ? column / MAX(group, 1) : 0; }

INLINE Row row_of(const Matrix *matrix, int64_t expert, int64_t row) {
    int64_t number = expert * matrix->rows + row, columns = matrix->columns, height = matrix->block_rows;
    int64_t block = height == 1 ? number : expert * ceil_div(matrix->rows, height) + row / height;
    int64_t group = block * groups_in(columns, GROUP);
    Row own = matrix->planes;
    own.codes += number * row_bytes(matrix);
    own.scales += group * PER_GROUP * SCALE_BYTES;
    own.zeros += group;
    own.high += number * (columns >> 3) * HIGH_BITS;
    own.super_scales += block * groups_in(columns, SUPER_GROUP) * PER_GROUP * size_of(SUPER);
    return own;
}

// The byte of each word that `place` numbers.
INLINE ints byte_at(ints words, int place) { return (ints)((uints)words >> 8 * place & 255); }

// Which of a lane's eight columns is at this place of its two words.
INLINE int column_at(int part, int place) { return BITS == 4 ? 2 * place + part : 4 * part + place; }

// Each byte, which is below 16, replaced by that entry of a table.
INLINE ints look_up(ints codes, const uint8_t table[16]) {
#if LANES == 16
    return (ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (x86_ints)codes);
#elif LANES == 8
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (ints)_mm256_shuffle_epi8(twice, (x86_ints)codes);
#else
    typedef uint8_t bytes __attribute__((vector_size(16)));
    bytes found;
    for (int n = 0; n < 16; n++) found[n] = table[((bytes)codes)[n]];
    return (ints)found;
#endif
}

#define HIGH_WORD(lane) lane * HIGH_BITS / 4
#define HIGH_PLACE(lane) lane * HIGH_BITS % 4

// Where codes become numbers: a byte for each of `count` columns, which is CODE_OF_ZERO more than its weight in units
// of the scale. FP8 stays as it is.
INLINE void byte_codes(ints parts[2], Row row, int64_t column, int64_t count) {
    static const uint8_t fp4_in_halves[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    static const int8_t iq4[16] = {IQ4_VALUES};
    if (BITS == 4) {
        ints both = load_bytes(row.codes + bytes_of(column), bytes_of(count));
        parts[0] = both & 0x0f0f0f0f, parts[1] = both >> 4 & 0x0f0f0f0f;
    } else {
        UNROLL for (int n = 0; n < 2; n++)
            parts[n] = load_bytes(row.codes + column + n * CHUNK / 2, count - n * CHUNK / 2);
        deal(parts, 2);
    }
    if (HIGH_BITS) {
        ints words = load_bytes(row.high + (column >> 3) * HIGH_BITS, (count >> 3) * HIGH_BITS);
        uints high = (uints)SHUFFLE(words, words, HIGH_WORD) >> (uints){EACH_LANE(HIGH_PLACE)};
        uint32_t mask = 0x10101010 * ((1 << HIGH_BITS) - 1);
        parts[0] |= (ints)(high << 4 & mask), parts[1] |= (ints)(high & mask);
    }
    UNROLL for (int n = 0; n < 2; n++) {
        if (CODE == FP4) parts[n] = look_up(parts[n], fp4_in_halves);
        if (CODE == IQ4) parts[n] = look_up(parts[n], (const uint8_t *)iq4);
        if (SIGN_SHIFT) parts[n] ^= (int32_t)0x80808080;
    }
}

// The sign, exponent and fraction go to their places in a float, which then is 2 to the 120 times too small.
INLINE floats from_fp8(ints words, int place) {
    return (floats)((ints)((uints)words << (24 - 8 * place)) >> 4 & (int32_t)0x87f00000) * 0x1p120f;
}

#define SCALE_OF(lane) 8 * lane / SCALE_SPAN * PER_GROUP
#define MIN_OF(lane) SCALE_OF(lane) + MINS
#define SUPER_OF(lane) lane % PER_GROUP

// Those of each lane's group.
typedef struct {
    floats scales, zeros, mins;
} Groups;

// `count` numbers of a plane of scales, from `index` on.
INLINE floats stored_scales(const char *scales, int64_t index, int64_t count) {
    if ((int)STORED < EXPONENT) return load_up_to(scales, index, STORED, count);
    ints bytes = load_signed_bytes(scales + index, count);
    if ((int)STORED == EXPONENT) return (floats)((bytes & 255) << 23);
    return (int)STORED == E4M3 ? from_fp8(bytes, 0) : to_floats(bytes);
}

// Where scales, zero points and mins are found, for `count` columns.
INLINE Groups find_groups(Row row, int64_t column, int64_t count) {
    int64_t first = group_of(column, GROUP), groups = ceil_div(count, SCALE_SPAN);
    floats each = stored_scales(row.scales, first * PER_GROUP, groups * PER_GROUP);
    if ((int)SUPER != NONE) {
        floats super = load_up_to(row.super_scales, group_of(column, SUPER_GROUP) * PER_GROUP, SUPER, PER_GROUP);
        each *= SHUFFLE(super, super, SUPER_OF);
    }
    Groups found = {SHUFFLE(each, each, SCALE_OF), splat(CODE_OF_ZERO)};
    if (CODE == FP4) found.scales *= 0.5f;
    if (MINS) found.mins = SHUFFLE(each, each, MIN_OF);
    if (ZEROS) {
        floats zeros = to_floats(load_signed_bytes(row.zeros + first, groups) + SIGN_SHIFT);
        found.zeros = SHUFFLE(zeros, zeros, SCALE_OF);
    }
    return found;
}

// Up to CHUNK numbers in their own order, with zeros after them.
INLINE Chunk full_size_chunk(const void *numbers, int dtype, int64_t column, int64_t count) {
    Chunk chunk;
    UNROLL for (int part = 0; part < PARTS; part++) {
        int64_t first = column + part * LANES * WORD, left = count - part * LANES * WORD;
        chunk.parts[part] = WORD == PAIRS ? load_bytes((const uint16_t *)numbers + first, 2 * left)
                                          : (ints)load_up_to(numbers, first, dtype, left);
    }
    return chunk;
}

// `count` columns of a row, from `column` on. Beyond them it has finite numbers, which the inputs' zeros cancel.
INLINE Chunk weight_chunk(Row row, int64_t column, int64_t count) {
    if (CODE == FULL_SIZE) return full_size_chunk(row.codes, STORED, column, count);
    Chunk chunk;
    ints codes[2];
    byte_codes(codes, row, column, count);
    Groups groups = find_groups(row, column, count);
    if (WORD == BYTES) {
        chunk.parts[0] = codes[0], chunk.parts[1] = codes[1], chunk.scales[0] = groups.scales;
        chunk.offsets[0] = MINS ? groups.mins : groups.zeros * groups.scales;
        return chunk;
    }
    UNROLL for (int n = 0; n < PARTS; n++) {
        int part = n / 4, place = n % 4;
        floats values = to_floats(byte_at(codes[part], place)) - groups.zeros;
        if (CODE == FP8) values = from_fp8(codes[part], place);
        chunk.parts[column_at(part, place)] = (ints)(values * groups.scales - groups.mins);
    }
    return chunk;
}

#define NEIGHBOUR(lane) lane ^ 1
#define NEXT_PAIR(lane) lane ^ 2

INLINE ints larger(ints a, ints b) { return (ints)where(a > b, (floats)a, (floats)b); }

// Rounds each block of inputs to signed bytes, with a scale of its own. `columns[n]` has column `n` of each lane.
INLINE Chunk rounded_to_bytes(const ints columns[8]) {
    ints largest = (ints)splat(1e-30f), sums = {0};  // sizes are compared as integers, so that NaN wins and spreads
    UNROLL for (int n = 0; n < 8; n++) largest = larger(largest, columns[n] & 0x7fffffff);
    largest = larger(largest, SHUFFLE(largest, largest, NEIGHBOUR));
    if (BLOCK_LANES == 4) largest = larger(largest, SHUFFLE(largest, largest, NEXT_PAIR));
    Chunk chunk = {0};
    floats factor = 127 / (floats)largest;
    UNROLL for (int n = 0; n < 8; n++) {
        ints code = (ints)((floats)columns[column_at(n / 4, n % 4)] * factor + 0x1.8p23f) - (ints)splat(0x1.8p23f);
        chunk.parts[n / 4] |= (ints)((uints)(code & 255) << 8 * (n % 4));
        sums -= code;
    }
    sums += SHUFFLE(sums, sums, NEIGHBOUR);
    if (BLOCK_LANES == 4) sums += SHUFFLE(sums, sums, NEXT_PAIR);
    sums &= (lane_numbers() & (BLOCK_LANES - 1)) == 0;
    chunk.scales[0] = (floats)largest * (1.0f / 127);
    chunk.offsets[0] = OFFSETS_VARY ? to_floats(sums) : (floats)(sums * CODE_OF_ZERO);
    return chunk;
}

// `count` inputs from `column` on, each where `weight_chunk` puts its weight, with zeros after them.
INLINE Chunk input_chunk(const void *inputs, int64_t column, int64_t count) {
    if (CODE == FULL_SIZE) return full_size_chunk(inputs, DTYPE, column, count);
    ints columns[8];
    UNROLL for (int n = 0; n < 8; n++)
        columns[n] = (ints)load_up_to(inputs, column + n * LANES, DTYPE, count - n * LANES);
    deal(columns, 8);
    if (WORD == BYTES) return rounded_to_bytes(columns);
    Chunk chunk;
    UNROLL for (int n = 0; n < PARTS; n++) chunk.parts[n] = columns[n];
    return chunk;
}
