// A packed matrix as plain numbers, in one pass. Macros: those of cuda_weights.cuh.

#include "cuda_weights.cuh"

// A thread takes an octet in each of a few rows, so that it has several loads in flight.
extern "C" __global__ void expand(const u8* __restrict__ codes, const void* __restrict__ scales,
                                  const i8* __restrict__ zeros, const u32* __restrict__ high,
                                  const void* __restrict__ super_scales, T* __restrict__ output, int rows,
                                  int columns) {
    constexpr int ROWS = 4;
    int octets = columns / 8, thread = blockIdx.x * blockDim.x + threadIdx.x;
    int first = thread / octets * ROWS, octet = thread % octets;
    if (first >= rows) return;
    Octet own[ROWS];
    Group groups[ROWS];
#pragma unroll
    for (int each = 0; each < ROWS; each++) {
        int row = min(first + each, rows - 1);
        own[each] = reinterpret_cast<const Octet*>(codes)[i64(row) * octets + octet];
        groups[each] = Groups(scales, zeros, high, super_scales, 0, rows, columns).at(row, 8 * octet);
    }
#pragma unroll
    for (int each = 0; each < ROWS; each++) {
        Floats weights = to_floats(own[each], groups[each].of_octet(octet));
        Vector<T, 8> narrowed;
#pragma unroll
        for (int i = 0; i < 8; i++) narrowed[i] = T(weights[i]);
        if (first + each < rows) store(output + i64(first + each) * columns + 8 * octet, narrowed);
    }
}
