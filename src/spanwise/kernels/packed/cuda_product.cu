// Inputs times a matrix, or each pair's inputs times its expert's, straight from the stored weights.
//
// A block takes a tile of rows by TOKENS inputs through the columns, a step at a time. Weights go from memory to the
// registers of the lane that uses them, a step ahead. Only the inputs, which all rows need, pass through shared memory.
//
// Macros: those of cuda_weights.cuh; CORES; TOKENS; ROW_WARPS, of a block's four warps, while the others take further
// columns; and TRANSPOSED, for full-size weights that are stored as (columns, rows).

#include "cuda_weights.cuh"
#include "cuda_cores.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, COLUMN_WARPS = WARPS / ROW_WARPS, TILE_ROWS = ROW_WARPS * WARP;
constexpr int CHUNK_OCTETS = BITS < 16 ? 16 / BITS : 1;  // a chunk is what a lane loads of a row: 16 bytes or more
constexpr int CHUNK = 8 * CHUNK_OCTETS, CHUNKS = COLUMN_WARPS * SLICES, STEP = CHUNKS * CHUNK;
constexpr int CHUNK_GROUPS = GROUP % CHUNK || CHUNK * HIGH_BITS > 32 ? 2 : 1;
constexpr bool HAS_ROOM = sizeof(CORES) < 128 * sizeof(float);  // beside the sums, for the next step's inputs

// In units of shared memory, padded so that the lanes which read together use different banks.
constexpr int CHUNK_STRIDE = CHUNK_OCTETS * CORES::UNITS | 1, TOKEN_STRIDE = (CHUNKS * CHUNK_STRIDE | 4) + CORES::SKEW;

struct Tile {
    int expert, row, first, count;  // its inputs are `count` from `first`, in the order of the experts
};

// The blocks take expert after expert, and then row after row. So those that read the same weights run side by side,
// and share them through the cache. A block that is left over gets no inputs.
INLINE Tile find_tile(const i64* ids, const i64* starts, int experts, int count, int rows) {
    int row_tiles = ceil_div(rows, TILE_ROWS), tile = blockIdx.x / row_tiles;
    int expert = 0, first_tile = 0, start = 0;
    if (ids && u32(ids[tile]) >= u32(experts)) return {};  // another rank's
    if (ids) expert = ids[tile], first_tile = start = tile, count = 1;
    if (starts)
        for (int lane = threadIdx.x % WARP;; expert += WARP) {  // each lane looks at an expert
            if (expert >= experts) return {};
            start = starts[min(expert + lane, experts)], count = starts[min(expert + lane + 1, experts)] - start;
            int tiles = ceil_div(count, TOKENS), so_far = tiles;
#pragma unroll
            for (int distance = 1; distance < WARP; distance *= 2) {
                int before = __shfl_up_sync(ALL_LANES, so_far, distance);
                if (lane >= distance) so_far += before;
            }
            if (u32 found = __ballot_sync(ALL_LANES, first_tile + so_far > tile)) {
                int owner = __ffs(found) - 1;
                expert += owner, first_tile += __shfl_sync(ALL_LANES, so_far - tiles, owner);
                start = __shfl_sync(ALL_LANES, start, owner), count = __shfl_sync(ALL_LANES, count, owner);
                break;
            }
            first_tile += __shfl_sync(ALL_LANES, so_far, WARP - 1);
        }
    int tiles = ceil_div(count, TOKENS), own = blockIdx.x - first_tile * row_tiles, skipped = own % tiles * TOKENS;
    return {expert, own / tiles * TILE_ROWS, start + skipped, min(count - skipped, TOKENS)};
}

// A lane's weights for one step.
struct Chunks {
    Vector<Octet, CHUNK_OCTETS> codes[BAND];
    Group groups[BAND][CHUNK_GROUPS];
};

// A lane's rows. Past the matrix's edges it has the last row or chunk again, whose sums are dropped or inputs zero.
struct Band {
    const uint4* codes;
    Groups groups;
    int first, rows, columns;

    INLINE Band(const u8* stack, Groups groups, int expert, int first, int rows, int columns)
        : codes(reinterpret_cast<const uint4*>(stack + i64(expert) * rows * (columns / 8 * BITS))),
          groups(groups), first(first), rows(rows), columns(columns) {}

    INLINE Chunks fetch(int wanted) const {
        u32 column = min(wanted, columns - CHUNK);
        Chunks chunks = {};
#if TRANSPOSED
        const T* own = reinterpret_cast<const T*>(codes) + min(first, rows - BAND);
        Vector<T, 8> weights[BAND];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            Vector<T, BAND> across = load<BAND>(own + i64(column + i) * rows);
#pragma unroll
            for (int each = 0; each < BAND; each++) weights[each][i] = across[each];
        }
#pragma unroll
        for (int each = 0; each < BAND; each++) chunks.codes[each][0] = bit_cast<Octet>(weights[each]);
#else
#pragma unroll
        for (int each = 0; each < BAND; each++) {
            constexpr int LOADS = CHUNK * BITS / 128;
            u32 row = min(first + each, rows - 1), chunk = row * (u32(columns) / CHUNK) + column / CHUNK;
            Vector<uint4, LOADS> words;  // they pass by the first cache, and leave it to the scales
#pragma unroll
            for (int i = 0; i < LOADS; i++) words[i] = __ldcg(codes + chunk * LOADS + i);
            chunks.codes[each] = bit_cast<Vector<Octet, CHUNK_OCTETS>>(words);
            if (CHUNK_GROUPS == 2) groups.halves_at(row, column, chunks.groups[each]);
            else chunks.groups[each][0] = groups.at(row, column);
        }
#endif
        return chunks;
    }
};

// A thread's part in bringing a step's inputs to shared memory: one octet of columns, for a few of the tokens.
struct Stager {
    static constexpr int OCTETS = STEP / 8, TOKENS_APART = THREADS / OCTETS, TURNS = ceil_div(TOKENS, TOKENS_APART);
    using Fetched = Vector<u32, sizeof(Inputs) / 4>;
    int sources[TURNS];  // rows of the inputs, or -1 past the tile's last token
    Fetched fetched[TURNS];
    int octet = threadIdx.x % OCTETS, first_token = threadIdx.x / OCTETS;

    template <class Source>
    INLINE Stager(Source source_of) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) sources[turn] = source_of(first_token + turn * TOKENS_APART);
    }

    INLINE void fetch(const T* inputs, int start, int columns) {
        u32 in_row = columns / 8, own = start / 8 + octet;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            fetched[turn] = {};
            if (sources[turn] >= 0 && own < in_row)
                fetched[turn] = reinterpret_cast<const Fetched*>(inputs)[sources[turn] * in_row + own];
        }
    }

    INLINE void stage(Unit* shared) const {
        shared += octet / CHUNK_OCTETS * CHUNK_STRIDE + octet % CHUNK_OCTETS * CORES::UNITS;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            if (int token = first_token + turn * TOKENS_APART; TOKENS % TOKENS_APART == 0 || token < TOKENS) {
                auto staged = CORES::staged(bit_cast<Inputs>(fetched[turn]));
                store(shared + token * TOKEN_STRIDE, bit_cast<Vector<Unit, CORES::UNITS>>(staged));
            }
    }
};

// For experts, `count` is the number of pairs, of which each `repeats` share a row of inputs. Their experts are given
// as `ids`, for a tile each, or as `pairs` and `starts`. Where `partials` is given, blockIdx.y takes `span` columns.
extern "C" __global__ void __launch_bounds__(THREADS, CORES::BLOCKS)
    product(const T* __restrict__ inputs, const u8* __restrict__ codes, const void* __restrict__ scales,
            const i8* __restrict__ zeros, const u32* __restrict__ high, const void* __restrict__ super_scales,
            const T* __restrict__ bias, const i64* __restrict__ ids, const i64* __restrict__ pairs,
            const i64* __restrict__ starts, T* __restrict__ output, float* __restrict__ partials, int experts,
            int count, int repeats, int rows, int columns, int span) {
    __shared__ union {
        Unit inputs[TOKENS * TOKEN_STRIDE];
        float sums[COLUMN_WARPS][TOKENS][TILE_ROWS + 1];
    } shared;

    Tile tile = find_tile(ids, starts, experts, count, rows);
    if (!tile.count) return;
    auto pair_of = [&](int token) { return pairs ? int(pairs[tile.first + token]) : tile.first + token; };

    CORES cores(threadIdx.x % WARP);
    int warp = threadIdx.x / WARP, warp_row = warp % ROW_WARPS * WARP, column_warp = warp / ROW_WARPS;
    int chunk = column_warp * SLICES + cores.slice, start = blockIdx.y * span, stop = min(start + span, columns);
    Groups groups(scales, zeros, high, super_scales, tile.expert, rows, columns);
    Band band(codes, groups, tile.expert, tile.row + warp_row + BAND * cores.band, rows, columns);
    Chunks next = band.fetch(start + chunk * CHUNK);
    Stager stager([&](int token) { return token < tile.count ? pair_of(token) / repeats : -1; });
    stager.fetch(inputs, start, columns);

#pragma unroll 1
    for (int column = start; column < stop; column += STEP) {
        stager.stage(shared.inputs);
        Chunks now = next;
        int ahead = column + STEP;
        if (ahead < stop) next = band.fetch(ahead + chunk * CHUNK);
        if (ahead < stop && HAS_ROOM) stager.fetch(inputs, ahead, columns);
        __syncthreads();
        if (column + column_warp * SLICES * CHUNK < columns && tile.row + warp_row < rows)  // as one, in a warp
#pragma unroll
            for (int octet = 0; octet < CHUNK_OCTETS; octet++) {
                decltype(CORES::decoded(Octet(), Group())) weights[BAND];
#pragma unroll
                for (int row = 0; row < BAND; row++) {
                    Group group = now.groups[row][octet * CHUNK_GROUPS / CHUNK_OCTETS].of_octet(octet);
                    weights[row] = CORES::decoded(now.codes[row][octet], group);
                }
                cores.multiply(weights, shared.inputs + chunk * CHUNK_STRIDE + octet * CORES::UNITS, TOKEN_STRIDE);
            }
        if (!HAS_ROOM) stager.fetch(inputs, ahead, columns);
        __syncthreads();
    }

    cores.finish([&](int token, int row, float sum) { shared.sums[column_warp][token][warp_row + row] = sum; });
    __syncthreads();
    int in_tile = threadIdx.x % TILE_ROWS, row = tile.row + in_tile;
    for (int token = threadIdx.x / TILE_ROWS; token < tile.count && row < rows; token += THREADS / TILE_ROWS) {
        float sum = bias && blockIdx.y == 0 ? float(bias[row]) : 0.0f;
#pragma unroll
        for (int each = 0; each < COLUMN_WARPS; each++) sum += shared.sums[each][token][in_tile];
        i64 at = i64(pair_of(token)) * rows + row;
        if (partials) partials[i64(blockIdx.y) * count * rows + at] = sum;
        else output[at] = T(sum);
    }
}
