// The gated delta rule. A head's state S is a matrix of KEY_SIZE by VALUE_SIZE, and each token does this, with its
// query q and key k at unit length:
//
//     S = exp(g) S;    S += k (beta (v - k'S));    output = q'S / sqrt(KEY_SIZE)
//
// g is one number for each head, or with DECAYS_BY_CHANNEL one for each row of S. The columns of S don't depend on each
// other, so a block keeps COLUMNS of them in registers from the first token to the last. A thread has a part of two
// columns. The tokens' inputs and outputs pass through shared memory, TILE at a time.
#include "slots.cuh"

constexpr int PARTS = 8;                      // the lanes that share a pair of columns
constexpr int PAIRS = WARP / PARTS;           // in a warp
constexpr int TILE = COLUMNS / 2;             // the lanes of each pair of columns prepare one token
constexpr int THREADS = TILE * PARTS;
constexpr int QUADS = (KEY_SIZE + 4 * PARTS - 1) / (4 * PARTS);  // a thread's rows come in runs of four
constexpr int ROWS = 4 * QUADS;
constexpr int PITCH = QUADS * PARTS + 2;      // of a token in shared memory, padded against bank conflicts
constexpr float EPSILON = 1e-6f;

using Quad = Vector<float, 4>;
using Pair = Vector<float, 2>;

INLINE float sum_parts(float value) {
#pragma unroll
    for (int step = PAIRS; step < WARP; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// The row of S that is a thread's `i`th. Those from KEY_SIZE on are padding, and stay zero.
INLINE int row_of(int part, int i) { return (i / 4 * PARTS + part) * 4 + i % 4; }
INLINE bool is_real(int row) { return KEY_SIZE == ROWS * PARTS || row < KEY_SIZE; }

// Puts a thread's part of one token's vector into shared memory.
template <typename Entry>
INLINE void stage(Quad* staged, int part, Entry entry) {
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        Quad entries;
#pragma unroll
        for (int i = 0; i < 4; i++) entries[i] = entry(4 * quad + i);
        staged[quad * PARTS + part] = entries;
    }
}

INLINE void stage_normalized(Quad* staged, int part, const T* vector, float length) {
    float own[ROWS], squares = 0;
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        own[i] = is_real(row_of(part, i)) ? float(vector[row_of(part, i)]) : 0.0f;
        squares += own[i] * own[i];
    }
    const float scale = length * rsqrtf(sum_parts(squares) + EPSILON);
    stage(staged, part, [&](int i) { return own[i] * scale; });
}

extern "C" __global__ void __launch_bounds__(128) gated_delta_rule(
    const T* __restrict__ query, const T* __restrict__ key, const T* __restrict__ value,
    const float* __restrict__ g, const BETA* __restrict__ beta,
    float* states, const i64* __restrict__ sources, const i64* __restrict__ targets, T* __restrict__ outputs,
    int count, int kept, int key_heads, i64 query_stride, i64 key_stride, i64 value_stride) {
    static_assert(THREADS == 128, "the launch bounds");
    __shared__ Quad queries[TILE][PITCH], keys[TILE][PITCH], decays[TILE][DECAYS_BY_CHANNEL ? PITCH : 1];
    __shared__ Pair values[TILE][TILE], results[TILE][TILE];
    __shared__ float betas[TILE];

    if (has_earlier_twin(targets)) return;
    const int row = blockIdx.z, head = blockIdx.y, heads = gridDim.y, key_head = head / (heads / key_heads);
    const int part = threadIdx.x % WARP / PAIRS, pair = threadIdx.x / WARP * PAIRS + threadIdx.x % PAIRS;
    const int first_column = blockIdx.x * COLUMNS, column = first_column + 2 * pair;
    auto exists = [&](int column) { return VALUE_SIZE % COLUMNS == 0 || column < VALUE_SIZE; };
    auto is_held = [&](int i) { return exists(column) && is_real(row_of(part, i)); };
    auto in_slot = [&](i64 slot, int i) {
        float* first = states + ((slot * heads + head) * KEY_SIZE + row_of(part, 0)) * VALUE_SIZE + column;
        return first + row_of(0, i) * VALUE_SIZE;
    };

    Pair state[ROWS];
    const i64 source = sources[row];
#pragma unroll
    for (int i = 0; i < ROWS; i++) state[i] = is_held(i) ? load<2>(in_slot(source, i)) : Pair{};
    auto store_state = [&](i64 slot) {  // it is whole after any token, and needs no barrier
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (is_held(i)) store(in_slot(slot, i), state[i]);
    };

    for (int first = 0; first < count; first += TILE) {
        const int tokens = min(count - first, TILE);
        if (pair - pair % PAIRS < tokens) {  // whole warps, in which the spare lanes repeat the last token
            const i64 token = i64(row) * count + first + min(pair, tokens - 1), gate = token * heads + head;
            const T* own_value = value + token * value_stride + head * VALUE_SIZE + first_column;
#pragma unroll
            for (int run = 0; run < COLUMNS; run += PARTS) {
                const int i = run + part;
                values[pair][i / 2][i % 2] = exists(first_column + i) ? float(own_value[i]) : 0.0f;
            }
            if (part == 0) betas[pair] = float(beta[gate]);
            if (DECAYS_BY_CHANNEL)
                stage(decays[pair], part, [&](int i) {
                    return is_real(row_of(part, i)) ? expf(g[gate * KEY_SIZE + row_of(part, i)]) : 0.0f;
                });
            else if (part == 0)
                decays[pair][0][0] = expf(g[gate]);
            const float scale = rsqrtf(float(KEY_SIZE));
            stage_normalized(queries[pair], part, query + token * query_stride + key_head * KEY_SIZE, scale);
            stage_normalized(keys[pair], part, key + token * key_stride + key_head * KEY_SIZE, 1);
        }
        __syncthreads();

        for (int t = 0; t < tokens; t++) {
            Quad k[QUADS];
            Pair predicted{}, delta, result{};
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                const Quad decay = decays[t][DECAYS_BY_CHANNEL ? quad * PARTS + part : 0];
                k[quad] = keys[t][quad * PARTS + part];
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    float& entry = state[4 * quad + i / 2][i % 2];
                    entry *= decay[DECAYS_BY_CHANNEL ? i / 2 : 0];
                    predicted[i % 2] += k[quad][i / 2] * entry;
                }
            }
#pragma unroll
            for (int i = 0; i < 2; i++) delta[i] = betas[t] * (values[t][pair][i] - sum_parts(predicted[i]));
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                const Quad q = queries[t][quad * PARTS + part];
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    float& entry = state[4 * quad + i / 2][i % 2];
                    entry += k[quad][i / 2] * delta[i % 2];
                    result[i % 2] += q[i / 2] * entry;
                }
            }
#pragma unroll
            for (int i = 0; i < 2; i++) result[i] = sum_parts(result[i]);
            if (part == 0) results[t][pair] = result;
            if (const int later = count - 1 - first - t; later < kept) store_state(target_of(targets, kept, later));
        }
        __syncthreads();

        for_each_twin(targets, [&](i64 twin) {
            const int i = threadIdx.x % COLUMNS;
            for (int t = threadIdx.x / COLUMNS; t < tokens && exists(first_column + i); t += THREADS / COLUMNS)
                outputs[((twin * count + first + t) * heads + head) * VALUE_SIZE + first_column + i] =
                    T(results[t][i / 2][i % 2]);
        });
    }
}
