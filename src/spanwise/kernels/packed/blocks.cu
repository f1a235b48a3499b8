// Expands rows of GGUF blocks, and multiplies by them. Macros: T, the type of inputs and results; TOKENS, the most
// inputs that share a decoded weight; and those of blocks_source.py.

constexpr u32 OCTETS = COLUMNS / 8;       // in a block
constexpr int ROWS = 4;                   // of a warp, which share the inputs that it loads
constexpr u32 RUN = TOKENS == 1 ? 4 : 1;  // a lane's neighbouring octets, which share the work on their scales

#ifdef FLOATS
using FLOAT32 = float;
using FLOAT16 = half;
using BFLOAT16 = bfloat16;

INLINE Vector<float, 8> weights_of(const u8* block, u32 octet) {
    Vector<FLOATS, 8> stored = load<8>(reinterpret_cast<const FLOATS*>(block) + 8 * octet);
    Vector<float, 8> weights;
#pragma unroll
    for (int i = 0; i < 8; i++) weights[i] = float(stored[i]);
    return weights;
}
#else
struct Octet {
    unsigned long long codes;
    float scale, min;
};

// Blocks are aligned to two bytes, and no more.
INLINE u32 read_1(const u8* at) { return *at; }
INLINE u32 read_2(const u8* at) { return *reinterpret_cast<const u16*>(at); }
INLINE u32 read_4(const u8* at) { return read_2(at) | read_2(at + 2) << 16; }
INLINE unsigned long long read_8(const u8* at) { return read_4(at) | (unsigned long long)read_4(at + 4) << 32; }
INLINE float from_float16(u32 bits) { return half_to_float(bits); }

#define LET const auto
#define TABLE __device__ const
DECODER

// No code is converted as an integer: with its sign flipped, it becomes the last byte of the float 2^23.
INLINE Vector<float, 8> weights_of(const u8* block, u32 octet) {
    Octet found = decode(block, octet);
    Vector<float, 8> weights;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        u32 bits = __byte_perm(u32(found.codes >> i / 4 * 32) ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
        weights[i] = fmaf(__uint_as_float(bits) - (0x1p23f + 128), found.scale, -found.min);
    }
    return weights;
}
#endif

extern "C" __global__ void expand(const u8* __restrict__ blocks, T* __restrict__ output, i64 octets) {
    i64 octet = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (octet >= octets) return;
    Vector<float, 8> weights = weights_of(blocks + octet / OCTETS * BYTES, octet % OCTETS);
    Vector<T, 8> narrowed;
#pragma unroll
    for (int i = 0; i < 8; i++) narrowed[i] = T(weights[i]);
    store(output + 8 * octet, narrowed);
}

// blockIdx.y numbers a tile of inputs; or with `ids` a pair, whose expert they name; or with `starts` an expert, whose
// pairs are a run of `pairs`. `shared_by` pairs have the same row of inputs.
extern "C" __global__ void product(const T* __restrict__ inputs, const u8* __restrict__ blocks, const i64* ids,
                                   const i64* pairs, const i64* starts, T* __restrict__ output, int experts, int count,
                                   int shared_by, int rows, int columns) {
    int lane = threadIdx.x % WARP, first_row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP * ROWS, y = blockIdx.y;
    if (first_row >= rows || (ids && u32(ids[y]) >= u32(experts))) return;  // that expert is another rank's
    int start = starts ? starts[y] : y * TOKENS, stop = starts ? starts[y + 1] : min(start + TOKENS, count);
    i64 row_bytes = columns / COLUMNS * BYTES;
    const u8* matrix = blocks + (ids ? ids[y] : starts ? y : 0) * rows * row_bytes;
    for (; start < stop; start += TOKENS) {
        int own[TOKENS], input_rows[TOKENS];
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            int place = min(start + token, stop - 1);
            own[token] = pairs ? pairs[place] : place, input_rows[token] = own[token] / shared_by;
        }
        float sums[TOKENS][ROWS] = {};
        for (u32 run = lane; run < columns / 8 / RUN; run += WARP) {
#pragma unroll
            for (u32 n = 0; n < RUN; n++) {
                u32 offset = run / (OCTETS / RUN) * BYTES, octet = run % (OCTETS / RUN) * RUN + n;
                Vector<float, 8> weights[ROWS];
#pragma unroll
                for (int row = 0; row < ROWS; row++)
                    weights[row] = weights_of(matrix + min(first_row + row, rows - 1) * row_bytes + offset, octet);
#pragma unroll
                for (int token = 0; token < TOKENS; token++) {
                    if (token && start + token >= stop) break;
                    Vector<T, 8> given = load<8>(inputs + i64(input_rows[token]) * columns + 8 * (RUN * run + n));
#pragma unroll
                    for (int i = 0; i < 8 * ROWS; i++)
                        sums[token][i / 8] += float(given[i % 8]) * weights[i / 8][i % 8];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < TOKENS * ROWS; i++) {
            int token = i / ROWS, row = first_row + i % ROWS;
            float sum = warp_sum(sums[token][i % ROWS]);
            if (lane == 0 && start + token < stop && row < rows) output[i64(own[token]) * rows + row] = T(sum);
        }
    }
}
