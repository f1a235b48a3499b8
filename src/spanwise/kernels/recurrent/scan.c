// scan.cu for the CPU. A thread takes LANES channels, whose steps it computes together.
#include "slots.h"

KERNEL void selective_scan(const void *x, const void *dt, const void *B, const void *C, const void *log_rates,
                           const void *bias, const void *skip, float *states, const int64_t *sources,
                           const int64_t *targets, float *outputs, int64_t count, int kept, int channels, int heads,
                           int groups, int64_t x_stride, int64_t dt_stride, int64_t B_stride, int64_t C_stride,
                           float least_step, float most_step, int rows) {
#pragma omp parallel for collapse(2) if (rows * count * channels * SIZE > PARALLEL_WORK)
    for (int row = 0; row < rows; row++)
        for (int first = 0; first < channels; first += LANES) {
            if (has_earlier_twin(targets, row)) continue;
            const int lanes = MIN(channels - first, LANES);
            int head[LANES], in_group[LANES];
            floats biases = {0}, skips = {0}, head_rates = {0}, rates[LANES][VECTORS(SIZE)];
            for (int lane = 0; lane < lanes; lane++) {
                const int own = head[lane] = (first + lane) / (channels / heads);
                in_group[lane] = (first + lane) / (channels / groups) * SIZE;
                biases[lane] = load_one(bias, own, WEIGHT);
                skips[lane] = load_one(skip, own, WEIGHT);
                if (!RATES_BY_ENTRY) head_rates[lane] = load_one(log_rates, own, WEIGHT);
                else FOR_EACH_VECTOR(SIZE)
                    rates[lane][v] = -exponential(load_some(log_rates, own * SIZE + at, WEIGHT, SIZE - at));
            }
            head_rates = -exponential(head_rates);

            const float *from = states + (sources[row] * channels + first) * SIZE;
            float *to;
            for (int64_t token = row * count, later = count - 1; later >= 0; token++, later--, from = to) {
                to = states + (target_of(targets, kept, rows, row, later) * channels + first) * SIZE;
                floats inputs = load_some(x, token * x_stride + first, T, lanes), steps = {0}, sums = {0};
                for (int lane = 0; lane < lanes; lane++) steps[lane] = load_one(dt, token * dt_stride + head[lane], T);
                steps = round_to(softplus(round_to(steps + round_to(biases, T), T)), T);
                steps = where(steps > most_step, splat(most_step), maximum(splat(least_step), steps));
                const floats decays = exponential(steps * head_rates), added = steps * inputs;
                for (int lane = 0; lane < lanes; lane++) {
                    const int64_t B_at = token * B_stride + in_group[lane], C_at = token * C_stride + in_group[lane];
                    floats sum = {0};
                    FOR_EACH_VECTOR(SIZE) {
                        floats entries = load_some(from, lane * SIZE + at, FLOAT32, SIZE - at);
                        entries *= RATES_BY_ENTRY ? exponential(steps[lane] * rates[lane][v]) : splat(decays[lane]);
                        entries += added[lane] * load_some(B, B_at + at, T, SIZE - at);
                        store_some(to, lane * SIZE + at, FLOAT32, entries, SIZE - at);
                        sum += entries * load_some(C, C_at + at, T, SIZE - at);
                    }
                    sums[lane] = sum_lanes(sum);
                }
                store_some(outputs, token * channels + first, FLOAT32, sums + skips * inputs, lanes);
            }
        }
    copy_to_twins(outputs, count * channels * sizeof(float), targets, rows);
}
