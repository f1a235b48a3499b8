// Turns stored weights, and inputs, into the chunks of words that cpu_arithmetic.h multiplies.
#pragma once
#include "cpu_arithmetic.h"

enum {
    BITS = CODE == FULL_SIZE ? ((int)STORED == FLOAT32 ? 32 : 16) : CODE == UINT4 || CODE == FP4 ? 4 : 8,
    SCALE_BYTES = (int)STORED == EXPONENT ? 1 : (int)STORED == FLOAT32 ? 4 : 2,
    INT8_SHIFT = CODE != INT8 || (WORD == BYTES && (int)BYTE_SUMS == SIGNED_WEIGHTS) ? 0 : 128,  // makes them unsigned
    CODE_OF_ZERO = CODE == UINT4 ? 8 : CODE == FP4 ? 12 : INT8_SHIFT,  // as `byte_codes` gives them
    SCALE_SPAN = GROUP && GROUP < CHUNK ? GROUP : CHUNK,               // of a chunk's columns
};

// A matrix, or a stack of them, as in layout.py. The codes of a full-size one are its weights.
typedef struct {
    const char *codes, *scales, *zeros;
    int64_t rows, columns, block_rows;
} Matrix;

typedef struct {
    const char *codes, *scales, *zeros;
} Row;

INLINE int64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
INLINE int64_t bytes_of(int64_t columns) { return BITS == 4 ? columns >> 1 : columns * (BITS / 8); }
INLINE int64_t row_bytes(const Matrix *matrix) { return bytes_of(matrix->columns); }

INLINE Row row_of(const Matrix *matrix, int64_t expert, int64_t row) {
    int64_t number = expert * matrix->rows + row, groups = GROUP ? ceil_div(matrix->columns, MAX(GROUP, 1)) : 1;
    int64_t height = matrix->block_rows;
    int64_t scale = groups * (height == 1 ? number : expert * ceil_div(matrix->rows, height) + row / height);
    const char *codes = matrix->codes + number * row_bytes(matrix);
    return (Row){codes, matrix->scales + scale * SCALE_BYTES, matrix->zeros + scale};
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

// Where codes become numbers: a byte for each of `count` columns, which is CODE_OF_ZERO more than its weight in units
// of the scale. FP8 stays as it is.
INLINE void byte_codes(ints parts[2], Row row, int64_t column, int64_t count) {
    static const uint8_t fp4_in_halves[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    if (BITS == 4) {
        ints both = load_bytes(row.codes + bytes_of(column), bytes_of(count));
        parts[0] = both & 0x0f0f0f0f, parts[1] = both >> 4 & 0x0f0f0f0f;
    } else {
        UNROLL for (int n = 0; n < 2; n++)
            parts[n] = load_bytes(row.codes + column + n * CHUNK / 2, count - n * CHUNK / 2);
        deal(parts, 2);
    }
    UNROLL for (int n = 0; n < 2; n++) {
        if (INT8_SHIFT) parts[n] ^= (int32_t)0x80808080;
        if (CODE == FP4) parts[n] = look_up(parts[n], fp4_in_halves);
    }
}

// The sign, exponent and fraction go to their places in a float, which then is 2 to the 120 times too small.
INLINE floats from_fp8(ints words, int place) {
    return (floats)((ints)((uints)words << (24 - 8 * place)) >> 4 & (int32_t)0x87f00000) * 0x1p120f;
}

#define GROUP_OF(lane) 8 * lane / SCALE_SPAN
#define WORD_OF_GROUP(lane) 2 * lane / SCALE_SPAN

// For each lane, the byte of its group, from an array that has one for each.
INLINE uints group_bytes(const char *from, int64_t groups) {
    ints bytes = load_bytes(from, groups), places = (ints){EACH_LANE(GROUP_OF)} & 3;
    return (uints)SHUFFLE(bytes, bytes, WORD_OF_GROUP) >> 8 * (uints)places & 255;
}

// Where scales and zero points are found: those of each lane, for `count` columns.
INLINE void find_scales(floats *scales, floats *zeros, Row row, int64_t column, int64_t count) {
    int64_t first = GROUP ? (uint64_t)column / MAX(GROUP, 1) : 0, groups = ceil_div(count, SCALE_SPAN);
    if ((int)STORED == EXPONENT) {
        *scales = (floats)(group_bytes(row.scales + first, groups) << 23);
    } else {
        ints each = (ints)load_up_to(row.scales, first, STORED, groups);
        *scales = (floats)SHUFFLE(each, each, GROUP_OF);
    }
    if (CODE == FP4) *scales *= 0.5f;
    *zeros = splat(CODE_OF_ZERO);
    if (ZEROS) *zeros = to_floats(((ints)(group_bytes(row.zeros + first, groups) << 24) >> 24) + INT8_SHIFT);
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
    floats scales, zeros;
    byte_codes(codes, row, column, count);
    find_scales(&scales, &zeros, row, column, count);
    if (WORD == BYTES) {
        chunk.parts[0] = codes[0], chunk.parts[1] = codes[1], chunk.scales[0] = scales, chunk.offsets[0] = zeros;
        return chunk;
    }
    UNROLL for (int n = 0; n < PARTS; n++) {
        int part = n / 4, place = n % 4;
        floats values = CODE == FP8 ? from_fp8(codes[part], place) : to_floats(byte_at(codes[part], place)) - zeros;
        chunk.parts[column_at(part, place)] = (ints)(values * scales);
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
    chunk.offsets[0] = ZEROS ? to_floats(sums) : (floats)(sums * CODE_OF_ZERO);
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
