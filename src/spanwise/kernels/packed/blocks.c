// Expands rows of GGUF blocks to float32 on the CPU, and multiplies by them. Macros: those of blocks_source.py.
#include "vectors.h"

#ifdef FLOATS
INLINE void expand_block(float *restrict weights, const uint8_t *restrict block) {
    UNROLL for (int column = 0; column < COLUMNS; column += LANES)
        store(weights, column, FLOAT32, load(block, column, FLOATS));
}
#else
typedef struct {
    uint64_t codes;
    float scale, min;
} Octet;

INLINE uint32_t read_1(const uint8_t *at) { return *at; }
INLINE uint32_t read_2(const uint8_t *at) { return *(const uint16_t *)at; }
INLINE uint32_t read_4(const uint8_t *at) { return *(const uint32_t __attribute__((aligned(1))) *)at; }
INLINE uint64_t read_8(const uint8_t *at) { return *(const uint64_t __attribute__((aligned(1))) *)at; }
INLINE float from_float16(uint32_t bits) { return from_halves((halves){bits}, FLOAT16)[0]; }

#define LET const __auto_type
#define TABLE static const
DECODER

typedef float eight __attribute__((vector_size(32), aligned(1)));
typedef int8_t eight_codes __attribute__((vector_size(8)));

// Unrolled, a block's offsets are constants, and its octets share the work on their scales.
INLINE void expand_block(float *restrict weights, const uint8_t *restrict block) {
    UNROLL for (int octet = 0; octet < COLUMNS / 8; octet++) {
        Octet found = decode(block, octet);
#ifdef X86
        eight values = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(found.codes)));
#else
        eight values = __builtin_convertvector((eight_codes)found.codes, eight);
#endif
        *(eight *)(weights + 8 * octet) = HAS_MINS ? values * found.scale - found.min : values * found.scale;
    }
}
#endif

KERNEL void expand(float *output, const uint8_t *blocks, int64_t count) {
#pragma omp parallel for
    for (int64_t block = 0; block < count; block++) expand_block(output + block * COLUMNS, blocks + block * BYTES);
}

INLINE float dot(const float *inputs, const float *weights, int64_t columns) {
    floats sums[4] = {0};
    for (int64_t column = 0; column < columns; column += 4 * LANES)
        UNROLL for (int n = 0; n < 4; n++)
            if (COLUMNS % (4 * LANES) == 0 || column + n * LANES < columns)
                sums[n] += load(inputs, column + n * LANES, FLOAT32) * load(weights, column + n * LANES, FLOAT32);
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// With `starts`, each of the `experts` has a run of `pairs`, and `shared_by` pairs have the same row of inputs.
// Without, there is one matrix. A row is expanded once, and stays in the cache for all its inputs.
KERNEL void product(float *output, const float *inputs, const uint8_t *blocks, const int64_t *pairs,
                    const int64_t *starts, int64_t experts, int64_t count, int64_t shared_by, int64_t rows,
                    int64_t columns) {
#pragma omp parallel
    {
        float weights[columns] __attribute__((aligned(64)));
        for (int64_t expert = 0; expert < experts; expert++) {
            int64_t start = starts ? starts[expert] : 0, stop = starts ? starts[expert + 1] : count;
            if (start == stop) continue;
#pragma omp for nowait
            for (int64_t row = 0; row < rows; row++) {
                const uint8_t *from = blocks + (expert * rows + row) * (columns / COLUMNS) * BYTES;
                for (int64_t block = 0; block < columns / COLUMNS; block++)
                    expand_block(weights + block * COLUMNS, from + block * BYTES);
                for (int64_t place = start; place < stop; place++) {
                    int64_t pair = pairs ? pairs[place] : place;
                    output[pair * rows + row] = dot(inputs + pair / shared_by * columns, weights, columns);
                }
            }
        }
    }
}
