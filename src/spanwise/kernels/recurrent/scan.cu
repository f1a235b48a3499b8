// Mamba's selective scan. Each channel has a state s of SIZE numbers, and each token does this, for its input x:
//
//     step = softplus(dt + bias);    s = exp(-step exp(log_rate)) s + step x B;    output = C's + skip x
//
// The channels of a head share dt, bias, skip and, unless RATES_BY_ENTRY, one rate. Those of a group share B and C.
// PARTS lanes keep a channel's state in registers from the first token to the last.
#include "slots.cuh"

constexpr int ENTRIES = (SIZE + PARTS - 1) / PARTS;

extern "C" __global__ void __launch_bounds__(128) selective_scan(
    const T* __restrict__ x, const T* __restrict__ dt, const T* __restrict__ B, const T* __restrict__ C,
    const WEIGHT* __restrict__ log_rates, const WEIGHT* __restrict__ bias, const WEIGHT* __restrict__ skip,
    float* states, const i64* __restrict__ sources, const i64* __restrict__ targets, float* outputs,
    int count, int kept, int channels, int heads, int groups, i64 x_stride, i64 dt_stride, i64 B_stride, i64 C_stride,
    float least_step, float most_step) {
    if (has_earlier_twin(targets)) return;
    const int row = blockIdx.z, part = threadIdx.x % PARTS, wanted = (blockIdx.x * blockDim.x + threadIdx.x) / PARTS;
    const int channel = min(wanted, channels - 1);  // spare lanes are needed in the shuffles, but store nothing
    const int head = channel / (channels / heads), in_group = channel / (channels / groups) * SIZE + part;
    auto is_held = [&](int i) { return SIZE % PARTS == 0 || i * PARTS + part < SIZE; };
    auto in_slot = [&](i64 slot, int i) { return states + (slot * channels + channel) * SIZE + i * PARTS + part; };

    float state[ENTRIES], rates[ENTRIES];
    const i64 source = sources[row], first = i64(row) * count;
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        state[i] = is_held(i) ? *in_slot(source, i) : 0.0f;
        rates[i] = is_held(i) ? -expf(float(log_rates[RATES_BY_ENTRY ? head * SIZE + i * PARTS + part : head])) : 0.0f;
    }
    const float own_bias = rounded<T>(float(bias[head])), own_skip = float(skip[head]);
    const bool stores = wanted < channels && part == 0;

    for (i64 token = first; token < first + count; token++) {
        const float input = float(x[token * x_stride + channel]);
        const float shifted = rounded<T>(float(dt[token * dt_stride + head]) + own_bias);
        float step = rounded<T>(shifted > 20 ? shifted : log1pf(expf(shifted))), sum = 0;
        step = step < least_step ? least_step : step > most_step ? most_step : step;
#pragma unroll
        for (int i = 0; i < ENTRIES; i++)
            if (is_held(i)) {
                const float added = step * input * float(B[token * B_stride + in_group + i * PARTS]);
                state[i] = expf(step * rates[RATES_BY_ENTRY ? i : 0]) * state[i] + added;
                sum += float(C[token * C_stride + in_group + i * PARTS]) * state[i];
            }
        sum = warp_sum<PARTS>(sum);
        if (stores) outputs[token * channels + channel] = sum + own_skip * input;
        if (const int later = first + count - 1 - token; later < kept && wanted < channels) {
            const i64 target = target_of(targets, kept, later);
#pragma unroll
            for (int i = 0; i < ENTRIES; i++)
                if (is_held(i)) *in_slot(target, i) = state[i];
        }
    }

    for_each_twin(targets, [&](i64 twin) {
        for (int t = 0; t < count && stores && twin != row; t++)
            outputs[(twin * count + t) * channels + channel] = outputs[(first + t) * channels + channel];
    });
}
