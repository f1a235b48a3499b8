// Paged attention on the CPU, for a few queries a row. The tensors are those of `PagedCall`.
//
// The rows' keys are cut into splits of one length, which the threads share out. A split reads each of its pages once,
// for all heads, and keeps a running softmax for each query. Then the splits of each row are merged.
#include "vectors.h"

#define SCALED_TOGETHER 32  // values in an 8-bit cache, as GROUP in kv_quantization.py
#define FEWEST_KEYS 64      // in a split
#define CACHE_LINE 64
#define BOOLEAN -1          // a mask's dtype

typedef struct {
    const char *data;
    int size, bytes;  // of an entry
} Pages;

typedef struct {
    const void *query, *mask, *sinks;
    Pages keys, values;
    const int64_t *tables, *starts;
    int64_t table_step, mask_row_step, mask_head_step;
    int count, heads, key_heads, page, width, window, dtype, mask_dtype, sinks_dtype, is_8bit;
    float scale, softcap;
} Call;

// One query's softmax over the keys of one split so far.
typedef struct {
    floats highest;    // score, in every lane
    floats totals;     // of the weights, by lane
    floats vectors[];  // the weighted sum of the values, and then the query
} Softmax;

INLINE Softmax *softmax_of(const Call *call, void *scratch, int64_t split, int token, int head) {
    int64_t step = 2 + VECTORS(call->values.size) + VECTORS(call->keys.size);
    return (Softmax *)((floats *)scratch + ((split * call->count + token) * call->heads + head) * step);
}

INLINE floats load_codes(const int8_t *codes, int count) {
    int8_t __attribute__((vector_size(LANES))) some = {0};
    if (count >= LANES) memcpy(&some, codes, LANES);
    else memcpy(&some, codes, count);
#ifdef X86
    __m128i bytes = {0};
    memcpy(&bytes, &some, LANES);
    return to_floats((ints)X86(cvtepi8_epi32)(bytes));
#else
    return __builtin_convertvector(some, floats);
#endif
}

// One head's entries for a tile of LANES tokens, as tile[vector][token]. The next tile's are prefetched meanwhile.
INLINE void load_tile_as(int dtype, int is_8bit, Pages pages, const int64_t *slots, int head, floats tile[][LANES]) {
    for (int token = 0; token < LANES; token++) {
        const char *entry = pages.data + (slots[token] + head) * pages.bytes;
        const char *next = pages.data + (slots[LANES + token] + head) * pages.bytes;
        for (int at = 0; at < pages.bytes; at += CACHE_LINE) __builtin_prefetch(next + at, 0, 2);
        for (int at = 0, vector = 0; at < pages.size; at += LANES, vector++)
            tile[vector][token] = is_8bit ? load_codes((const int8_t *)entry + at, pages.size - at) *
                                                load_one(entry + pages.size, at / SCALED_TOGETHER, dtype)
                                          : load_some(entry, at, dtype, pages.size - at);
    }
}

static void load_tile(const Call *call, Pages pages, const int64_t *slots, int head, floats tile[][LANES]) {
    if (call->is_8bit) load_tile_as(call->dtype, 1, pages, slots, head, tile);
    else if (call->dtype == FLOAT32) load_tile_as(FLOAT32, 0, pages, slots, head, tile);
    else if (call->dtype == BFLOAT16) load_tile_as(BFLOAT16, 0, pages, slots, head, tile);
    else load_tile_as(FLOAT16, 0, pages, slots, head, tile);
}

// The query's product with each key of a tile, a lane for each.
INLINE floats products(const floats *query, floats keys[][LANES], int vectors) {
    floats sums[LANES];
    UNROLL for (int key = 0; key < LANES; key++) sums[key] = query[0] * keys[0][key];
    for (int vector = 1; vector < vectors; vector++)
        UNROLL for (int key = 0; key < LANES; key++) sums[key] += query[vector] * keys[vector][key];
    UNROLL for (int n = 0; n < LANES - 1; n++) {  // a tree, whose nodes take the places of the leaves that are done
        floats a = sums[2 * n % LANES], b = sums[(2 * n + 1) % LANES];
        sums[n] = SHUFFLE(a, b, EVEN) + SHUFFLE(a, b, ODD);
    }
    return sums[LANES - 2];
}

// The scores of the keys from position `at` on, with minus infinity for those that the query doesn't see.
INLINE floats masked(const Call *call, floats scores, int row, int token, int head, int at) {
    int start = call->starts[row], left = start + call->count - at;
    ints lanes = lane_numbers();
    if (!call->mask) {
        ints behind = start + token - at - lanes;
        return where((behind >= 0) & (behind < call->window), scores, splat(-INFINITY));
    }
    int64_t index = row * call->mask_row_step + head * call->mask_head_step + (token + 1LL) * call->width - left;
    if (call->mask_dtype == BOOLEAN)
        return where(load_codes((const int8_t *)call->mask + index, left) != 0, scores, splat(-INFINITY));
    return where(lanes < left, scores + load_some(call->mask, index, call->mask_dtype, left), splat(-INFINITY));
}

INLINE void accumulate(Softmax *softmax, floats scores, floats values[][LANES], int vectors) {
    floats highest = maximum(splat(max_lanes(scores)), softmax->highest);
    floats weights = exponential(scores - highest), fading = exponential(softmax->highest - highest);
    softmax->highest = highest;
    softmax->totals = softmax->totals * fading + weights;
    for (int vector = 0; vector < vectors; vector++) {
        floats sums[2] = {softmax->vectors[vector] * fading};
        UNROLL for (int key = 0; key < LANES; key++) sums[key % 2] += weights[key] * values[vector][key];
        softmax->vectors[vector] = sums[0] + sums[1];
    }
}

static void begin_split(const Call *call, void *scratch, int split, int row) {
    int size = call->keys.size, value_vectors = VECTORS(call->values.size);
    for (int token = 0; token < call->count; token++)
        for (int head = 0; head < call->heads; head++) {
            Softmax *softmax = softmax_of(call, scratch, split, token, head);
            softmax->highest = splat(-1e30f);
            softmax->totals = splat(0);
            memset(softmax->vectors, 0, value_vectors * sizeof(floats));
            int64_t index = (((int64_t)row * call->count + token) * call->heads + head) * size;
            for (int at = 0; at < size; at += LANES)
                softmax->vectors[value_vectors + at / LANES] =
                    load_some(call->query, index + at, call->dtype, size - at) * call->scale;
        }
}

// For a row's keys from `low` up to `high`. The last tile is filled up by repeating the last key.
static void attend_split(const Call *call, void *scratch, int split, int row, int low, int high) {
    int group = call->heads / call->key_heads;
    int key_vectors = VECTORS(call->keys.size), value_vectors = VECTORS(call->values.size);
    floats keys[key_vectors][LANES] __attribute__((aligned(CACHE_LINE)));
    floats values[value_vectors][LANES] __attribute__((aligned(CACHE_LINE)));
    const int64_t *table = call->tables + row * call->table_step;
    begin_split(call, scratch, split, row);
    for (int at = low; at < high; at += LANES) {
        int64_t slots[2 * LANES];
        for (int n = 0; n < 2 * LANES; n++) {
            int position = MIN(at + n, high - 1);
            slots[n] = (table[position / call->page] * call->page + position % call->page) * call->key_heads;
        }
        for (int key_head = 0; key_head < call->key_heads; key_head++) {
            load_tile(call, call->keys, slots, key_head, keys);
            load_tile(call, call->values, slots, key_head, values);
            for (int token = 0; token < call->count; token++)
                for (int head = key_head * group; head < (key_head + 1) * group; head++) {
                    Softmax *softmax = softmax_of(call, scratch, split, token, head);
                    floats scores = products(softmax->vectors + value_vectors, keys, key_vectors);
                    if (call->softcap)  // a tanh
                        scores = call->softcap * (1 - 2 / (exponential(scores * (2 / call->softcap)) + 1));
                    accumulate(softmax, masked(call, scores, row, token, head, at), values, value_vectors);
                }
        }
    }
}

// Merges one query's splits, from `first` up to `last`, into its place in the output.
static void merge(const Call *call, void *scratch, int first, int last, int token, int head, void *output) {
    float sink = call->sinks ? load_one(call->sinks, head, call->sinks_dtype) : -INFINITY;
    floats highest = splat(sink), weights[last - first];
    for (int split = first; split < last; split++)
        highest = maximum(softmax_of(call, scratch, split, token, head)->highest, highest);
    float total = exponential(sink - highest)[0];
    for (int split = first; split < last; split++) {
        Softmax *softmax = softmax_of(call, scratch, split, token, head);
        weights[split - first] = exponential(softmax->highest - highest);
        total += sum_lanes(softmax->totals * weights[split - first]);
    }
    for (int at = 0; at < call->values.size; at += LANES) {
        floats sum = {0};
        for (int split = first; split < last; split++)
            sum += softmax_of(call, scratch, split, token, head)->vectors[at / LANES] * weights[split - first];
        store_some(output, at, call->dtype, sum / MAX(1e-30f, total), call->values.size - at);
    }
}

// `scratch` has a `Softmax` for each query of `rows + shares` splits.
KERNEL void decode(const void *query, const char *keys, const char *values, const int64_t *tables,
                   const int64_t *starts, const void *mask, const void *sinks, void *scratch, char *output, int rows,
                   int count, int heads, int key_heads, int page, int size, int key_bytes, int value_size,
                   int value_bytes, int64_t table_step, int64_t mask_row_step, int64_t mask_head_step, int width,
                   int window, float scale, float softcap, int dtype, int mask_dtype, int sinks_dtype, int is_8bit,
                   int shares, int threads) {
    const Call call = {query, mask, sinks, {keys, size, key_bytes}, {values, value_size, value_bytes}, tables, starts,
                       table_step, mask_row_step, mask_head_step, count, heads, key_heads, page, width, window, dtype,
                       mask_dtype, sinks_dtype, is_8bit, scale, softcap};
    int64_t all_keys = 0;
    int lengths[rows], firsts[rows + 1];  // each row's keys, and its first split
    for (int row = 0; row < rows; row++) all_keys += lengths[row] = MIN(starts[row] + count, width);
    int share = VECTORS(MAX((all_keys + shares - 1) / shares, FEWEST_KEYS)) * LANES;
    firsts[0] = 0;
    for (int row = 0; row < rows; row++) firsts[row + 1] = firsts[row] + (lengths[row] + share - 1) / share;

#pragma omp parallel num_threads(threads) if (firsts[rows] > 1)
    {
#pragma omp for schedule(dynamic)
        for (int split = 0; split < firsts[rows]; split++) {
            int row = 0;
            while (firsts[row + 1] <= split) row++;
            int stop = starts[row] + count, low = stop - lengths[row] + (split - firsts[row]) * share;
            attend_split(&call, scratch, split, row, low, MIN(low + share, stop));
        }
#pragma omp for nowait
        for (int place = 0; place < rows * count * heads; place++) {
            int row = place / heads / count;
            merge(&call, scratch, firsts[row], firsts[row + 1], place / heads % count, place % heads,
                  output + (int64_t)place * value_size * size_of(dtype));
        }
    }
}
