// What source.py's kernels are written in, for a GPU: a block takes a row, and its threads take neighbouring columns.
// The blocks along y share a wide row, unless it is summed. rows.h has the same names for the CPU.

typedef float floats;
enum { FLOAT32, BFLOAT16, FLOAT16 };

#define FOR_ROWS(count, width) const int row = blockIdx.x;

// A thread takes AT_ONCE columns with no branch between them, so that their loads overlap.
// One that is beyond the end repeats the last column, and stores the same value again.
#define FOR_COLUMNS(length)                                                                             \
    for (int base = blockIdx.y * blockDim.x * AT_ONCE + threadIdx.x; base < (length);                   \
         base += gridDim.y * blockDim.x * AT_ONCE)                                                      \
        _Pragma("unroll") for (int turn = 0, column = base; turn < AT_ONCE; turn++, column += blockDim.x)

// A loop's elements lie at `first`, `first + step` and so on, and there are `length` of them.
INLINE float read_columns(const void* tensor, int dtype, i64 first, int step, int column, int length) {
    const i64 index = first + min(column, length - 1) * step;
    if (dtype == FLOAT32) return static_cast<const float*>(tensor)[index];
    if (dtype == FLOAT16) return float(static_cast<const half*>(tensor)[index]);
    return float(static_cast<const bfloat16*>(tensor)[index]);
}

INLINE void write_columns(void* tensor, int dtype, i64 first, int step, int column, int length, float value) {
    const i64 index = first + min(column, length - 1) * step;
    if (dtype == FLOAT32) static_cast<float*>(tensor)[index] = value;
    else if (dtype == FLOAT16) static_cast<half*>(tensor)[index] = half(value);
    else static_cast<bfloat16*>(tensor)[index] = bfloat16(value);
}

INLINE float round_to(float x, int dtype) {
    return dtype == FLOAT16 ? rounded<half>(x) : rounded<bfloat16>(x);
}

INLINE float splat(float x) { return x; }
INLINE float where(bool condition, float yes, float no) { return condition ? yes : no; }
INLINE float within(float x, int column, int length) { return column < length ? x : 0.0f; }
INLINE float sum_of_row(float partial) { return block_sum(partial); }
INLINE float square_root(float x) { return sqrtf(x); }
INLINE float exponential(float x) { return expf(x); }
INLINE float sigmoid_of(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }  // an exact division has a branch
INLINE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }
INLINE float tanh_of(float x) { return tanhf(x); }
INLINE float erf_of(float x) { return erff(x); }
