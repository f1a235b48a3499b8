// Paged attention in CUDA C, for a few queries a row. The tensors are those of `PagedCall`.
//
// A block takes QUERIES queries that share a key head, and one split of a row's keys, a tile at a time. Each key and
// value goes from memory straight into the registers of the threads that need it, once. The arithmetic is float32.
//
// Constants: T, the dtype; MASK and SINK, those of the mask (u8 if it is boolean) and the sinks; SIZE and VALUE_SIZE,
// which are multiples of CHUNK; IS_8BIT; IS_MASKED; PAGE, the tokens in a page; GROUP, the heads that share a key
// head; QUERIES.

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int TILE = 64;             // keys
constexpr int CHUNK = 8;             // the values of an entry that a thread loads together
constexpr int SCALED_TOGETHER = 32;  // values in an 8-bit cache, as GROUP in kv_quantization.py
constexpr float LOWEST = -1e30f;     // finite, so that a query that has seen no key yet makes no NaN

// For the scores, four threads share a key, so that together they read whole sectors. Each has two keys.
constexpr int KEY_THREADS = 4, KEYS_EACH = TILE * KEY_THREADS / THREADS;
// For the weighted sum, a thread has one chunk of every TEAMS-th value.
constexpr int VALUE_CHUNKS = VALUE_SIZE / CHUNK;
constexpr int TEAM = VALUE_CHUNKS <= 8 ? 8 : VALUE_CHUNKS <= 16 ? 16 : VALUE_CHUNKS <= 32 ? 32 : 64;
constexpr int TEAMS = THREADS / TEAM;
// For the softmax, a warp has every WARPS-th query.
constexpr int QUERIES_EACH = (QUERIES + WARPS - 1) / WARPS;
// The chunks that a thread asks for before it uses the first, as far as its registers allow.
constexpr int IN_FLIGHT = sizeof(T) == 2 && QUERIES <= 8 ? 8 : 4;

using Floats = Vector<float, CHUNK>;

// A chunk of an entry of ENTRY values, as it is stored.
template <int ENTRY>
struct Chunk {
#if IS_8BIT
    static constexpr int BYTES = ENTRY + (ENTRY + SCALED_TOGETHER - 1) / SCALED_TOGETHER * sizeof(T);
    static constexpr int STEP = BYTES % 8 == 0 ? 8 : BYTES % 4 == 0 ? 4 : 2;  // what an entry is aligned to
    Vector<i8, STEP> codes[CHUNK / STEP];
    T scale;

    INLINE void read(const T* pages, i64 slot, int at) {
        const i8* entry = reinterpret_cast<const i8*>(pages) + slot * BYTES;
#pragma unroll
        for (int n = 0; n < CHUNK / STEP; n++) codes[n] = load<STEP>(entry + at + n * STEP);
        scale = load<1>(reinterpret_cast<const T*>(entry + ENTRY) + at / SCALED_TOGETHER)[0];
    }
    INLINE float operator[](int n) const { return float(codes[n / STEP][n % STEP]) * float(scale); }
#else
    Vector<T, CHUNK> stored;

    INLINE void read(const T* pages, i64 slot, int at) { stored = load<CHUNK>(pages + slot * ENTRY + at); }
    INLINE float operator[](int n) const { return float(stored[n]); }
#endif
};

// Adds a thread's part of the products of each query with its keys.
INLINE void multiply(const Floats (&asking)[SIZE / CHUNK][QUERIES | 1], const T* keys, const i64* slots,
                     float (&products)[KEYS_EACH][QUERIES]) {
    constexpr int CHUNKS = SIZE / CHUNK, AHEAD = IN_FLIGHT / KEYS_EACH;
    const int first_key = threadIdx.x / KEY_THREADS * KEYS_EACH;
#pragma unroll 1
    for (int first = threadIdx.x % KEY_THREADS; first < CHUNKS; first += AHEAD * KEY_THREADS) {
        Chunk<SIZE> chunks[AHEAD][KEYS_EACH];
#pragma unroll
        for (int n = 0; n < AHEAD; n++) {
            const int chunk = first + n * KEY_THREADS;
#pragma unroll
            for (int key = 0; key < KEYS_EACH; key++)
                if (CHUNKS % (AHEAD * KEY_THREADS) == 0 || chunk < CHUNKS)
                    chunks[n][key].read(keys, slots[first_key + key], chunk * CHUNK);
        }
#pragma unroll
        for (int n = 0; n < AHEAD; n++) {
            const int chunk = first + n * KEY_THREADS;
            if (CHUNKS % (AHEAD * KEY_THREADS) != 0 && chunk >= CHUNKS) break;
#pragma unroll
            for (int query = 0; query < QUERIES; query++) {
                const Floats part = asking[chunk][query];
#pragma unroll
                for (int at = 0; at < CHUNK; at++)
#pragma unroll
                    for (int key = 0; key < KEYS_EACH; key++) products[key][query] += part[at] * chunks[n][key][at];
            }
        }
    }
}

// Adds a thread's chunk of its values, by each query's weights.
INLINE void weigh(const float (&weights)[QUERIES][TILE], const T* values, const i64* slots,
                  float (&sums)[QUERIES][CHUNK]) {
    constexpr int RUN = 4, AHEAD = TILE / TEAMS < IN_FLIGHT ? 1 : IN_FLIGHT / RUN;  // keys in a run, and runs
    const int at = threadIdx.x % TEAM * CHUNK;
    if (at >= VALUE_SIZE) return;
#pragma unroll 1
    for (int first = threadIdx.x / TEAM * RUN; first < TILE; first += AHEAD * TEAMS * RUN) {
        Chunk<VALUE_SIZE> chunks[AHEAD][RUN];
#pragma unroll
        for (int n = 0; n < AHEAD; n++)
#pragma unroll
            for (int key = 0; key < RUN; key++) chunks[n][key].read(values, slots[first + n * TEAMS * RUN + key], at);
#pragma unroll
        for (int n = 0; n < AHEAD; n++)
#pragma unroll
            for (int query = 0; query < QUERIES; query++) {
                const auto run = *reinterpret_cast<const Vector<float, RUN>*>(&weights[query][first + n * TEAMS * RUN]);
#pragma unroll
                for (int key = 0; key < RUN; key++)
#pragma unroll
                    for (int column = 0; column < CHUNK; column++)
                        sums[query][column] += run[key] * chunks[n][key][column];
            }
    }
}

// The grid is (rows * tiles of queries, key heads, splits). With one split, the results go straight to `output`.
// Otherwise `parts` gets each split's, and `log_sums` the log of its total weight: minus infinity if it has no keys.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
attend(const T* __restrict__ query, const T* __restrict__ keys, const T* __restrict__ values,
       const i64* __restrict__ tables, const i64* __restrict__ starts, const MASK* __restrict__ mask,
       const SINK* __restrict__ sinks, float* __restrict__ parts, float* __restrict__ log_sums, T* __restrict__ output,
       int count, int width, int window, i64 table_step, i64 mask_row_step, i64 mask_head_step, float scale,
       float softcap) {
    __shared__ Floats asking[SIZE / CHUNK][QUERIES | 1];  // an odd length spreads a key's threads over the banks
    __shared__ Vector<float, 4> weight_runs[QUERIES][TILE / 4];
    __shared__ Floats team_sums[TEAMS][TEAM];
    __shared__ float fadings[QUERIES], totals[QUERIES];
    __shared__ i64 slots[2][TILE];  // of this tile's entries and the next one's, in turns
    auto& weights = reinterpret_cast<float(&)[QUERIES][TILE]>(weight_runs);  // and before that, the scores

    const int thread = threadIdx.x, warp = thread / WARP, lane = thread % WARP;
    const int key_head = blockIdx.y, key_heads = gridDim.y, split = blockIdx.z, splits = gridDim.z;
    const int tiles = ceil_div(count * GROUP, QUERIES), first_query = blockIdx.x % tiles * QUERIES;
    const int queries = min(count * GROUP - first_query, QUERIES);
    const i64 row = blockIdx.x / tiles;
    // Queries beyond the last repeat it, and so do keys, so that nothing is read out of bounds.
    auto token_of = [&](int n) { return (first_query + min(n, queries - 1)) / GROUP; };
    auto head_of = [&](int n) { return key_head * GROUP + (first_query + min(n, queries - 1)) % GROUP; };
    auto place_of = [&](int n) { return (row * count + token_of(n)) * key_heads * GROUP + head_of(n); };

    const int start = int(starts[row]), stop = start + count, first = max(stop - width, 0);
    const int share = ceil_div(ceil_div(stop - first, splits), TILE) * TILE;
    const int low = first + split * share, high = min(low + share, stop);
    if (low >= high) {
        if (thread < queries) log_sums[place_of(thread) * splits + split] = -INFINITY;
        return;
    }
    auto slot_of = [&](int wanted) {
        const unsigned position = min(wanted, high - 1);
        return (tables[row * table_step + position / PAGE] * PAGE + position % PAGE) * key_heads + key_head;
    };

    if (thread < TILE) slots[0][thread] = slot_of(low + thread);
    for (int n = thread; n < QUERIES * (SIZE / CHUNK); n += THREADS) {
        const int own = n / (SIZE / CHUNK), chunk = n % (SIZE / CHUNK);
        const auto given = load<CHUNK>(query + place_of(own) * SIZE + chunk * CHUNK);
#pragma unroll
        for (int at = 0; at < CHUNK; at++) asking[chunk][own][at] = float(given[at]) * scale;
    }
    float highest[QUERIES_EACH], total[QUERIES_EACH], sums[QUERIES][CHUNK] = {};
    int tokens[QUERIES_EACH];
#pragma unroll
    for (int n = 0; n < QUERIES_EACH; n++) {
        const bool has_sink = sinks && split == 0;
        highest[n] = has_sink ? fmaxf(float(sinks[head_of(warp + n * WARPS)]), LOWEST) : LOWEST;
        total[n] = has_sink && lane == 0;
        tokens[n] = token_of(warp + n * WARPS);
    }
    __syncthreads();

    for (int at = low, turn = 0; at < high; at += TILE, turn ^= 1) {
        const i64 next_slot = slot_of(at + TILE + thread % TILE);
        float products[KEYS_EACH][QUERIES] = {};
        multiply(asking, keys, slots[turn], products);
#pragma unroll
        for (int own = 0; own < QUERIES; own++) {
            // Each thread of a pair takes the sum of one key, and then the two pairs add theirs.
            const bool is_odd = thread % 2;
            float score = is_odd ? products[1][own] : products[0][own];
            score += __shfl_xor_sync(ALL_LANES, is_odd ? products[0][own] : products[1][own], 1);
            score += __shfl_xor_sync(ALL_LANES, score, 2);
            if (thread % KEY_THREADS < KEYS_EACH) weights[own][thread / KEY_THREADS * KEYS_EACH + is_odd] = score;
        }
        if (thread < TILE) slots[turn ^ 1][thread] = next_slot;
        __syncthreads();

#pragma unroll
        for (int n = 0; n < QUERIES_EACH; n++) {
            const int own = warp + n * WARPS;
            if (own >= QUERIES) break;  // for the whole warp
            float scores[TILE / WARP], most = highest[n];
#pragma unroll
            for (int part = 0; part < TILE / WARP; part++) {
                const int position = at + part * WARP + lane;
                float score = weights[own][part * WARP + lane];
                if (softcap) score = softcap * tanhf(score / softcap);
                bool is_seen = IS_MASKED ? position < high : unsigned(start + tokens[n] - position) < unsigned(window);
                if (IS_MASKED && is_seen) {
                    const i64 line = row * mask_row_step + head_of(own) * mask_head_step + i64(tokens[n]) * width;
                    const float given = float(mask[line + position - stop + width]);
                    if (sizeof(MASK) == 1) is_seen = given != 0;
                    else score += given;
                }
                scores[part] = is_seen ? score : -INFINITY;
                most = fmaxf(most, scores[part]);
            }
            most = warp_max(most);
            const float fading = __expf(highest[n] - most);
            highest[n] = most;
            total[n] *= fading;
#pragma unroll
            for (int part = 0; part < TILE / WARP; part++)
                total[n] += weights[own][part * WARP + lane] = __expf(scores[part] - most);
            if (lane == 0) fadings[own] = fading;
        }
        __syncthreads();

#pragma unroll
        for (int own = 0; own < QUERIES; own++)
#pragma unroll
            for (int column = 0; column < CHUNK; column++) sums[own][column] *= fadings[own];
        weigh(weights, values, slots[turn], sums);
        __syncthreads();
    }

#pragma unroll
    for (int n = 0; n < QUERIES_EACH; n++) {
        const int own = warp + n * WARPS;
        const float sum = warp_sum(total[n]), divisor = sum < 1e-30f ? 1e-30f : sum;  // which keeps a NaN
        if (own < queries && lane == 0) {
            totals[own] = divisor;
            if (splits > 1) log_sums[place_of(own) * splits + split] = highest[n] + __logf(divisor);
        }
    }
#pragma unroll
    for (int own = 0; own < QUERIES; own++) {
        if (own >= queries) break;  // for the whole block
#pragma unroll
        for (int column = 0; column < CHUNK; column++)
            team_sums[thread / TEAM][thread % TEAM][column] = sums[own][column];
        __syncthreads();
        const i64 place = place_of(own) * splits + split;
#pragma unroll 1
        for (int column = thread; column < VALUE_SIZE; column += THREADS) {
            float sum = 0;
#pragma unroll
            for (int team = 0; team < TEAMS; team++) sum += team_sums[team][column / CHUNK][column % CHUNK];
            sum = __fdividef(sum, totals[own]);
            if (splits > 1) parts[place * VALUE_SIZE + column] = sum;
            else output[place * VALUE_SIZE + column] = T(sum);
        }
        __syncthreads();
    }
}
