// Merges the results that decode.cu has left for each split of a row's keys. T is the output's dtype.

constexpr int THREADS = 128;  // no fewer than the splits

// The grid is (queries, columns / THREADS). Splits that had no keys come last, and have written only their `log_sums`.
extern "C" __global__ void __launch_bounds__(THREADS)
merge(const float* __restrict__ parts, const float* __restrict__ log_sums, T* __restrict__ output, int splits,
      int size) {
    __shared__ float sums[THREADS];
    const i64 place = blockIdx.x;
    const int thread = threadIdx.x, column = blockIdx.y * THREADS + thread;
    sums[thread] = thread < splits ? log_sums[place * splits + thread] : -INFINITY;
    __syncthreads();
    float highest = -INFINITY, used = 0;
#pragma unroll
    for (int split = thread % WARP; split < THREADS; split += WARP) {
        highest = fmaxf(highest, sums[split]);
        used += sums[split] != -INFINITY;
    }
    highest = warp_max(highest);
    const int stop = warp_sum(used);
    if (column >= size) return;
    float sum = 0, total = 0;
#pragma unroll 16
    for (int split = 0; split < stop; split++) {
        const float weight = __expf(sums[split] - highest);
        sum += weight * parts[(place * splits + split) * size + column];
        total += weight;
    }
    output[place * size + column] = T(sum / total);
}
