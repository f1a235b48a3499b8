// What source.py's kernels are written in, for a GPU: a block takes a row, and its threads take neighbouring columns.
// The blocks along y share a wide row, unless it is summed. rows.h has the same names for the CPU.

typedef float floats;
enum { FLOAT32, BFLOAT16, FLOAT16 };

#define FOR_ROWS(count, width) const int row = blockIdx.x;
#define FOR_COLUMNS(length) \
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; column < (length); column += gridDim.y * blockDim.x)

// A loop's elements lie at `first`, `first + step` and so on.
__device__ inline float read_columns(const void* tensor, int dtype, i64 first, int step, int column, int) {
    const i64 index = first + column * step;
    if (dtype == FLOAT32) return static_cast<const float*>(tensor)[index];
    if (dtype == FLOAT16) return float(static_cast<const half*>(tensor)[index]);
    return float(static_cast<const bfloat16*>(tensor)[index]);
}

__device__ inline void write_columns(void* tensor, int dtype, i64 first, int step, int column, int, float value) {
    const i64 index = first + column * step;
    if (dtype == FLOAT32) static_cast<float*>(tensor)[index] = value;
    else if (dtype == FLOAT16) static_cast<half*>(tensor)[index] = half(value);
    else static_cast<bfloat16*>(tensor)[index] = bfloat16(value);
}

__device__ inline float round_to(float x, int dtype) {
    return dtype == FLOAT16 ? rounded<half>(x) : rounded<bfloat16>(x);
}

__device__ inline float splat(float x) { return x; }
__device__ inline float where(bool condition, float yes, float no) { return condition ? yes : no; }
__device__ inline float within(float x, int, int) { return x; }
__device__ inline float sum_of_row(float partial) { return block_sum(partial); }
__device__ inline float square_root(float x) { return sqrtf(x); }
__device__ inline float exponential(float x) { return expf(x); }
__device__ inline float tanh_of(float x) { return tanhf(x); }
__device__ inline float erf_of(float x) { return erff(x); }
