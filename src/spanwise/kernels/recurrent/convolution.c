// convolution.cu for the CPU. A vector holds neighbouring channels.
#include "slots.h"

KERNEL void causal_convolution(const void *inputs, const void *weight, const void *bias, void *states,
                               const int64_t *sources, const int64_t *targets, void *outputs, int64_t count,
                               int kept, int64_t channels, int64_t row_stride, int64_t channel_stride,
                               int64_t token_stride, int has_silu, int rows) {
#pragma omp parallel for collapse(2) if (rows * channels * (count + WIDTH) > PARALLEL_WORK)
    for (int row = 0; row < rows; row++)
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            if (has_earlier_twin(targets, row)) continue;
            const int lanes = MIN(channels - channel, LANES);
            const int64_t from = (sources[row] * channels + channel) * WIDTH, own = row * row_stride;
            floats taps[WIDTH], window[WIDTH], offset = bias ? load_some(bias, channel, T, lanes) : splat(0);
            for (int i = 0; i < WIDTH; i++) {
                taps[i] = load_strided(weight, channel * WIDTH + i, WIDTH, T, lanes);
                window[i] = load_strided(states, from + i, WIDTH, T, lanes);
            }
            for (int64_t t = 0; t < count; t++) {
                const int64_t at = own + channel * channel_stride + t * token_stride;
                floats sum = offset;
                UNROLL for (int i = 0; i < WIDTH; i++) {
                    window[i] = i + 1 < WIDTH ? window[i + 1] : load_strided(inputs, at, channel_stride, T, lanes);
                    sum += taps[i] * window[i];
                }
                if (has_silu) sum /= 1 + exponential(-sum);
                store_some(outputs, (row * count + t) * channels + channel, T, sum, lanes);
                if (t + kept < count) continue;
                const int64_t to = (target_of(targets, kept, rows, row, count - 1 - t) * channels + channel) * WIDTH;
                for (int i = 0; i < lanes * WIDTH; i++) store_one(states, to + i, T, window[i % WIDTH][i / WIDTH]);
            }
        }
    copy_to_twins(outputs, count * channels * size_of(T), targets, rows);
}
