// What the recurrent kernels for the CPU share. slots.cuh says what slots and twins are.
#pragma once
#include "vectors.h"

#define PARALLEL_WORK 32768  // numbers, below which starting threads takes longer than the work
#define FOR_EACH_VECTOR(size) UNROLL for (int v = 0, at = 0; at < (size); v++, at += LANES)

// The slot for a row's state after a token that `later` others follow. States that aren't kept pass through the first.
INLINE int64_t target_of(const int64_t *targets, int kept, int rows, int row, int64_t later) {
    return targets[(later < kept ? kept - 1 - later : 0) * rows + row];
}

INLINE int has_earlier_twin(const int64_t *targets, int row) {
    for (int other = 0; other < row; other++)
        if (targets[other] == targets[row]) return 1;
    return 0;
}

// Gives each later twin the outputs of the first, `size` bytes in each row.
static void copy_to_twins(char *outputs, int64_t size, const int64_t *targets, int rows) {
    for (int row = 1; row < rows; row++) {
        int first = 0;
        while (targets[first] != targets[row]) first++;
        if (first < row) memcpy(outputs + row * size, outputs + first * size, size);
    }
}

// LANES numbers that are `stride` apart, or the `count` that there are.
INLINE floats load_strided(const void *array, int64_t index, int64_t stride, int dtype, int count) {
    if (stride == 1) return load_some(array, index, dtype, count);
    floats values = {0};
    for (int lane = 0; lane < MIN(count, LANES); lane++) values[lane] = load_one(array, index + lane * stride, dtype);
    return values;
}
