// Three ways for a warp to multiply 32 rows of weights by TOKENS inputs, and to sum in float32.
//
// Its lanes are eight `band`s of four neighbouring rows, by four `slice`s of the columns. A product doesn't depend on
// the order of its terms. So a lane hands the tensor cores whichever octet it has loaded, with the inputs of the same
// columns, and no weight ever moves between lanes.

constexpr int BAND = 4, SLICES = 4;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
using Unit = Vector<u32, 4>;  // of shared memory
using Inputs = Vector<T, 8>;

// Sums a band's rows over its slices, which are `distance` lanes apart. Each slice gets the row of its own number.
INLINE float sum_of_slices(float row0, float row1, float row2, float row3, int slice, int distance) {
    auto trade = [](float first, float second, bool keeps_second, int lanes) {
        return (keeps_second ? second : first) + __shfl_xor_sync(ALL_LANES, keeps_second ? first : second, lanes);
    };
    float lower = trade(row0, row1, slice & 1, distance), upper = trade(row2, row3, slice & 1, distance);
    return trade(lower, upper, slice & 2, 2 * distance);
}

// For any card and dtype.
struct Float32Cores {
    static constexpr int UNITS = 2;  // that an octet of inputs takes
    static constexpr int SKEW = 0;   // units between tokens, which keep the lanes in different banks
    // Those whose registers fit on a multiprocessor.
    static constexpr int BLOCKS = TOKENS == 1 && HIGH_BITS < 2 ? 4 : TOKENS <= 4 ? 3 : 2;
    int band, slice;
    float sums[TOKENS][BAND] = {};

    INLINE Float32Cores(int lane) : band(lane / SLICES), slice(lane % SLICES) {}

    static INLINE Floats staged(const Inputs& inputs) {
        Floats floats;
#pragma unroll
        for (int i = 0; i < 8; i++) floats[i] = float(inputs[i]);
        return floats;
    }

    static INLINE Floats decoded(const Octet& codes, Group group) { return to_floats(codes, group); }

    INLINE void multiply(const Floats (&weights)[BAND], const Unit* inputs, int token_stride) {
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            Floats given = bit_cast<Floats>(load<UNITS>(inputs + token * token_stride));
#pragma unroll
            for (int i = 0; i < 8; i++)
#pragma unroll
                for (int row = 0; row < BAND; row++) sums[token][row] += weights[row][i] * given[i];
        }
    }

    template <class Put>
    INLINE void finish(Put put) {
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            auto& own = sums[token];
            put(token, BAND * band + slice, sum_of_slices(own[0], own[1], own[2], own[3], slice, 1));
        }
    }
};

template <class Item>
constexpr bool IS_BFLOAT16 = false;
template <>
constexpr bool IS_BFLOAT16<bfloat16> = true;

template <class Item>
struct TensorCores {
    static constexpr int UNITS = 1;

    static INLINE Pairs staged(const Vector<Item, 8>& inputs) { return interleaved(bit_cast<Unit>(inputs)); }

    template <class Codes>
    static INLINE Pairs decoded(const Codes& codes, Group group) {
        if constexpr (sizeof codes == sizeof(Pairs)) {
            return interleaved(codes);
        } else if constexpr (IS_BFLOAT16<Item>) {
            Floats weights = to_floats(codes, group);
            Pairs pairs;
#pragma unroll
            for (int i = 0; i < 4; i++) pairs[i] = pair_of_bfloat16(weights[i], weights[i + 4]);
            return pairs;
        } else {
            return to_halves(codes, group);
        }
    }
};

// From capability 7.5. A lane has the inputs of the token that has its band's number.
struct TuringCores : TensorCores<T> {
    static constexpr int SKEW = 0, BLOCKS = (TOKENS == 8 ? 4 : 3) - (HIGH_BITS == 2);
    int band, slice;
    float sums[TOKEN_TILES][BAND / 2][4] = {};

    INLINE TuringCores(int lane) : band(lane / SLICES), slice(lane % SLICES) {}

    INLINE void multiply(const Pairs (&weights)[BAND], const Unit* inputs, int token_stride) {
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++) {
            Pairs given = inputs[(8 * tile + band) * token_stride];
#pragma unroll
            for (int i = 0; i < 4; i++)
#pragma unroll
                for (int row = 0; row < BAND; row += 2)
                    mma_m16n8k8<IS_BFLOAT16<T>>(sums[tile][row / 2], weights[row][i], weights[row + 1][i], given[i]);
        }
    }

    template <class Put>
    INLINE void finish(Put put) {
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++)
#pragma unroll
            for (int i = 0; i < 2 * BAND; i++)
                put(8 * tile + 2 * slice + i % 2, BAND * band + i / 2, sums[tile][i / 4][i % 4]);
    }
};

// For capability 7.0, where each slice is a product of its own, by lanes 4 * slice to 4 * slice + 3 and 16 further on.
struct VoltaCores : TensorCores<T> {
    static constexpr int SKEW = 2, BLOCKS = TOKENS == 8 ? 3 : 2;
    int band, slice;
    float sums[TOKEN_TILES][BAND][8] = {};

    INLINE VoltaCores(int lane) : band(lane % 4 + lane / 16 * 4), slice(lane / 4 % SLICES) {}

    INLINE void multiply(const Pairs (&weights)[BAND], const Unit* inputs, int token_stride) {
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++) {
            Pairs given = inputs[(8 * tile + band) * token_stride];
#pragma unroll
            for (int i = 0; i < 4; i += 2)
#pragma unroll
                for (int row = 0; row < BAND; row++)
                    mma_m8n8k4(sums[tile][row], weights[row][i], weights[row][i + 1], given[i], given[i + 1]);
        }
    }

    template <class Put>
    INLINE void finish(Put put) {
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                auto& own = sums[tile];
                float sum = sum_of_slices(own[0][i], own[1][i], own[2][i], own[3][i], slice, 4);
                put(8 * tile + (i & 5) + (band & 2), BAND * ((band & 5) + (i & 2)) + slice, sum);
            }
    }
};
