// delta_rule.cu for the CPU. A thread takes a head, whose state stays in its cache from one token to the next.
#include "slots.h"

INLINE void load_normalized(float *own, const void *array, int64_t index, float length) {
    floats entries[VECTORS(KEY_SIZE)], squares = {0};
    FOR_EACH_VECTOR(KEY_SIZE) {
        entries[v] = load_some(array, index + at, T, KEY_SIZE - at);
        squares += entries[v] * entries[v];
    }
    const float scale = length / sqrtf(sum_lanes(squares) + 1e-6f);
    FOR_EACH_VECTOR(KEY_SIZE) store_some(own, at, FLOAT32, entries[v] * scale, KEY_SIZE - at);
}

KERNEL void gated_delta_rule(const void *query, const void *key, const void *value, const float *g, const void *beta,
                             float *states, const int64_t *sources, const int64_t *targets, void *outputs,
                             int64_t count, int kept, int key_heads, int64_t query_stride, int64_t key_stride,
                             int64_t value_stride, int heads, int rows) {
#pragma omp parallel for collapse(2) if (rows * count * heads * KEY_SIZE * VALUE_SIZE > PARALLEL_WORK)
    for (int head = 0; head < heads; head++)
        for (int row = 0; row < rows; row++) {
            if (has_earlier_twin(targets, row)) continue;
            const int key_at = head / (heads / key_heads) * KEY_SIZE;
            const float *from = states + (sources[row] * heads + head) * KEY_SIZE * VALUE_SIZE;
            float *to;
            for (int64_t token = row * count, later = count - 1; later >= 0; token++, later--, from = to) {
                to = states + (target_of(targets, kept, rows, row, later) * heads + head) * KEY_SIZE * VALUE_SIZE;
                const int64_t gate = token * heads + head;
                float q[KEY_SIZE], k[KEY_SIZE], decay[KEY_SIZE];
                load_normalized(q, query, token * query_stride + key_at, 1 / sqrtf(KEY_SIZE));
                load_normalized(k, key, token * key_stride + key_at, 1);
                FOR_EACH_VECTOR(KEY_SIZE) {
                    const int64_t own = gate * KEY_SIZE + at, left = KEY_SIZE - at;
                    floats logs = DECAYS_BY_CHANNEL ? load_some(g, own, FLOAT32, left) : splat(g[gate]);
                    store_some(decay, at, FLOAT32, exponential(logs), left);
                }

                floats delta[VECTORS(VALUE_SIZE)], result[VECTORS(VALUE_SIZE)] = {0};
                const int64_t value_at = token * value_stride + head * VALUE_SIZE;
                FOR_EACH_VECTOR(VALUE_SIZE) delta[v] = load_some(value, value_at + at, T, VALUE_SIZE - at);
                for (int i = 0; i < KEY_SIZE; i++)
                    FOR_EACH_VECTOR(VALUE_SIZE)
                        delta[v] -= k[i] * decay[i] * load_some(from, i * VALUE_SIZE + at, FLOAT32, VALUE_SIZE - at);
                FOR_EACH_VECTOR(VALUE_SIZE) delta[v] *= load_one(beta, gate, BETA);
                for (int i = 0; i < KEY_SIZE; i++)
                    FOR_EACH_VECTOR(VALUE_SIZE) {
                        floats entries = load_some(from, i * VALUE_SIZE + at, FLOAT32, VALUE_SIZE - at);
                        entries = decay[i] * entries + k[i] * delta[v];
                        store_some(to, i * VALUE_SIZE + at, FLOAT32, entries, VALUE_SIZE - at);
                        result[v] += q[i] * entries;
                    }
                FOR_EACH_VECTOR(VALUE_SIZE) store_some(outputs, gate * VALUE_SIZE + at, T, result[v], VALUE_SIZE - at);
            }
        }
    copy_to_twins(outputs, count * heads * VALUE_SIZE * size_of(T), targets, rows);
}
