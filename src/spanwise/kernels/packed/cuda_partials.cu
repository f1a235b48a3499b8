// The splits of a product, added in a fixed order. T is the type of the results.
extern "C" __global__ void add_partials(const float* __restrict__ partials, T* __restrict__ output, int splits,
                                        int size) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= size) return;
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; split++) sum += partials[i64(split) * size + at];
    output[at] = T(sum);
}
