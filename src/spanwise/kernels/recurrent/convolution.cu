// A causal depthwise convolution of WIDTH taps, with an optional SiLU. Its state is each channel's last WIDTH inputs.
// A thread takes one channel of TILE tokens. Only the first tile reaches back into the state, so it also writes that.
// The states before draft tokens must all be within that tile.
#include "slots.cuh"

static_assert(WIDTH <= TILE, "only the first tile may read the state");
constexpr int RUN = 8;  // tokens whose loads are under way together

extern "C" __global__ void __launch_bounds__(128) causal_convolution(
    const T* __restrict__ inputs, const T* __restrict__ weight, const T* __restrict__ bias,
    T* states, const i64* __restrict__ sources, const i64* __restrict__ targets, T* __restrict__ outputs,
    int count, int kept, int channels, i64 row_stride, i64 channel_stride, i64 token_stride, int has_silu) {
    if (has_earlier_twin(targets)) return;
    const int row = blockIdx.z, channel = blockIdx.x * blockDim.x + threadIdx.x;
    const int first = blockIdx.y * TILE, end = channel < channels ? min(first + TILE, count) : first;
    auto output = [&](i64 row, int token) -> T& { return outputs[(row * count + token) * channels + channel]; };

    if (first < end) {
        const T* own = inputs + row * row_stride + channel * channel_stride;
        const T* after_state = states + (sources[row] * channels + channel + 1) * WIDTH;
        auto input = [&](int token) { return *(token < 0 ? after_state + token : own + token * token_stride); };

        auto store_state = [&](int later, const T* state) {
            T* to = states + (target_of(targets, kept, later) * channels + channel) * WIDTH;
#pragma unroll
            for (int i = 0; i < WIDTH; i++) to[i] = state[i];
        };

        T taps[WIDTH], window[WIDTH], last[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            taps[i] = weight[channel * WIDTH + i];
            window[i] = input(first - WIDTH + i);
            if (first == 0) last[i] = input(count - WIDTH + i);
        }
        const float offset = bias ? float(bias[channel]) : 0.0f;

        for (int start = first; start < end; start += RUN) {
            T run[RUN];
#pragma unroll
            for (int t = 0; t < RUN; t++) run[t] = own[min(start + t, end - 1) * token_stride];
#pragma unroll
            for (int t = 0; t < RUN; t++) {
                if (start + t == end) break;
                float sum = offset;
#pragma unroll
                for (int i = 0; i < WIDTH; i++) {
                    window[i] = i + 1 < WIDTH ? window[i + 1] : run[t];
                    sum += float(taps[i]) * float(window[i]);
                }
                output(row, start + t) = T(has_silu ? __fdividef(sum, 1 + __expf(-sum)) : sum);
                if (const int later = count - 1 - start - t; later && later < kept) store_state(later, window);
            }
        }
        if (first == 0) store_state(0, last);
    }

    for_each_twin(targets, [&](int twin) {
        for (int token = first; token < end && twin != row; token++) output(twin, token) = output(row, token);
    });
}
