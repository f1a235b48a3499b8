// What source.py's kernels are written in, for the CPU: a thread takes whole rows, and a vector of columns at a time.
// rows.cuh has the same names for a GPU.
#include "vectors.h"

typedef int64_t i64;

#define PRAGMA(text) _Pragma(#text)
#define FOR_ROWS(count, width)                                  \
    const i64 all_rows = (count);                               \
    PRAGMA(omp parallel for if (all_rows * (width) > 32768))    \
    for (i64 row = 0; row < all_rows; row++)
#define FOR_COLUMNS(length) for (int column = 0; column < (length); column += LANES)

// A loop's elements lie at `first`, `first + step` and so on, and there are `length` of them.
INLINE floats read_columns(const void *tensor, int dtype, i64 first, int step, int column, int length) {
    if (step == 0) return splat(load_one(tensor, first, dtype));
    if (step == 1) return load_some(tensor, first + column, dtype, length - column);
    floats gathered = {0};
    const int size = size_of(dtype), count = MIN(length - column, LANES);
    for (int lane = 0; lane < count; lane++)
        memcpy((char *)&gathered + lane * size, (const char *)tensor + (first + (column + lane) * step) * size, size);
    return load(&gathered, 0, dtype);
}

INLINE void write_columns(void *tensor, int dtype, i64 first, int step, int column, int length, floats values) {
    if (step == 1) return store_some(tensor, first + column, dtype, values, length - column);
    floats stored;
    store(&stored, 0, dtype, values);
    const int size = size_of(dtype), count = MIN(length - column, LANES);
    for (int lane = 0; lane < count; lane++)
        memcpy((char *)tensor + (first + (column + lane) * step) * size, (char *)&stored + lane * size, size);
}

// With zeros in the lanes that are beyond the loop's end.
INLINE floats within(floats values, int column, int length) {
    return where(lane_numbers() < length - column, values, splat(0));
}

INLINE floats sum_of_row(floats partial) { return splat(sum_lanes(partial)); }

INLINE floats square_root(floats x) {
#ifdef X86
    return X86(sqrt_ps)(x);
#else
    UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
#endif
}

INLINE floats sigmoid_of(floats x) { return 1.0f / (1.0f + exponential(-x)); }

// Near 0 it is Taylor's series, since the subtraction would lose the small digits.
INLINE floats tanh_of(floats x) {
    floats square = x * x;
    floats series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
    return where(square < 0.0625f, series, 1.0f - 2.0f / (exponential(x + x) + 1.0f));
}

// Formula 7.1.26 of Abramowitz and Stegun, which PyTorch's vectors use too. Its error is under 2e-7.
INLINE floats erf_of(floats x) {
    floats t = 1.0f / (1.0f + 0.3275911f * where(x < 0.0f, -x, x));
    floats inner = 1.421413741f + t * (t * 1.061405429f - 1.453152027f);
    floats series = t * (0.254829592f + t * (t * inner - 0.284496736f));
    floats size = 1.0f - series * exponential(-x * x);
    return where(x < 0.0f, -size, size);
}
