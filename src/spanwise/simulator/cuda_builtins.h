// What NVRTC gives a kernel without any header, and the instructions that kernels reach through PTX.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __constant__ static const
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx thread_index
#define blockIdx block_index
#define blockDim block_size
#define gridDim grid_size
#define AT_LINE int line = __builtin_LINE()

#define VECTORS(name, Item)                                                    \
    struct alignas(8) name##2 { Item x, y; };                                  \
    struct alignas(16) name##4 { Item x, y, z, w; };                           \
    inline name##2 make_##name##2(Item x, Item y) { return {x, y}; }           \
    inline name##4 make_##name##4(Item x, Item y, Item z, Item w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned)
#undef VECTORS

// Arithmetic

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), sqrtf(float), fabsf(float);
float sinf(float), cosf(float), tanhf(float), erff(float), floorf(float), ceilf(float), rintf(float), roundf(float);
float powf(float, float), fmaxf(float, float), fminf(float, float), copysignf(float, float), fmaf(float, float, float);
}
#define __expf expf
#define __logf logf
#define __fmaf_rn fmaf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define isnan __builtin_isnan
#define isinf __builtin_isinf
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fdividef(float first, float second) { return first / second; }
inline float __fdiv_rn(float first, float second) { return first / second; }
UNCHECKED inline float never_fused(volatile float value) { return value; }
inline float __fmul_rn(float first, float second) { return never_fused(first * second); }
inline float __fadd_rn(float first, float second) { return never_fused(first) + never_fused(second); }

template <class First, class Second>
inline auto min(First first, Second second) { return first < second ? first : second; }
template <class First, class Second>
inline auto max(First first, Second second) { return first > second ? first : second; }

#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __int_as_float __uint_as_float
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __float_as_int(value) __builtin_bit_cast(int, float(value))

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long bytes = (unsigned long)high << 32 | low;
    unsigned result = 0;
    for (int each = 0; each < 4; each++) result |= (bytes >> 8 * (selector >> 4 * each & 7) & 0xff) << 8 * each;
    return result;
}

#define CONVERSION __attribute__((always_inline)) inline
CONVERSION float half_to_float(unsigned short bits) {
    unsigned magnitude = bits & 0x7fff, sign = unsigned(bits & 0x8000) << 16;
    unsigned wide = magnitude < 0x400 ? __float_as_uint(magnitude * 0x1p-24f)
                                      : (magnitude << 13) + ((magnitude < 0x7c00 ? 112 : 224) << 23);
    return __uint_as_float(sign | wide);
}

CONVERSION unsigned short float_to_half(float value) {
    unsigned wide = __float_as_uint(value) & 0x7fffffff, sign = __float_as_uint(value) >> 16 & 0x8000;
    if (wide >= 0x47800000) return sign | (wide > 0x7f800000 ? 0x7e00 : 0x7c00);
    if (wide < 0x38800000) return sign | (__float_as_uint(__uint_as_float(wide) + 0.5f) - 0x3f000000);  // subnormal
    return sign | (wide - (112 << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
}

// Memory. No two threads run at once.

template <class Item>
inline Item __ldg(const Item* address) { return *address; }
#define __ldcg __ldg
inline void __threadfence() {}

template <class Item>
inline Item atomicAdd(Item* address, Item more) {
    static_assert(Item(0.5) == 0, "a sum of floats would depend on the order of the threads");
    return (*address += more) - more;
}

// Barriers and warps

UNCHECKED inline void __syncthreads(AT_LINE) { simulator::wait(simulator::AT_BARRIER, line); }
UNCHECKED inline void __syncwarp(unsigned mask = ~0u, AT_LINE) { simulator::exchange(mask, &mask, 0, line); }

template <class Item>
UNCHECKED inline Item __shfl_sync(unsigned mask, Item value, int source, int width = 32, AT_LINE) {
    source = (simulator::lane() & -width) | (source & (width - 1));
    return *(const Item*)simulator::exchange(mask, &value, sizeof value, line)[source];
}

template <class Item>
UNCHECKED inline Item __shfl_xor_sync(unsigned mask, Item value, int bits, int width = 32, AT_LINE) {
    int own = simulator::lane(), source = own ^ bits;
    return __shfl_sync(mask, value, source > (own | (width - 1)) ? own : source, 32, line);
}

template <class Item>
UNCHECKED inline Item __shfl_down_sync(unsigned mask, Item value, int distance, int width = 32, AT_LINE) {
    int own = simulator::lane() % width;
    return __shfl_sync(mask, value, own + distance < width ? own + distance : own, width, line);
}

template <class Item>
UNCHECKED inline Item __shfl_up_sync(unsigned mask, Item value, int distance, int width = 32, AT_LINE) {
    int own = simulator::lane() % width;
    return __shfl_sync(mask, value, own >= distance ? own - distance : own, width, line);
}

UNCHECKED inline unsigned __ballot_sync(unsigned mask, bool vote, AT_LINE) {
    auto* votes = simulator::exchange(mask, &vote, sizeof vote, line);
    unsigned result = 0;
    for (int lane = 0; lane < 32; lane++) result |= unsigned(*(const bool*)votes[lane]) << lane;
    return result;
}

inline bool __any_sync(unsigned mask, bool vote, AT_LINE) { return __ballot_sync(mask, vote, line); }
inline bool __all_sync(unsigned mask, bool vote, AT_LINE) { return !__ballot_sync(mask, !vote, line); }

// tensor_cores.cuh. The fragments are laid out as in the PTX manual.

UNCHECKED inline unsigned fma_halves(unsigned first, unsigned second, unsigned addend) {
    unsigned result = 0;
    for (int shift = 0; shift < 32; shift += 16) {
        float sum = half_to_float(first >> shift) * half_to_float(second >> shift) + half_to_float(addend >> shift);
        result |= unsigned(float_to_half(sum)) << shift;
    }
    return result;
}

UNCHECKED inline unsigned pair_of_bfloat16(float low, float high) {
    unsigned first = __float_as_uint(low), second = __float_as_uint(high);
    return (first + 0x7fff + (first >> 16 & 1)) >> 16 | (second + 0x7fff + (second >> 16 & 1)) >> 16 << 16;
}

template <bool IS_BFLOAT16, int PAIRS>
UNCHECKED inline const simulator::Message* exchange_pairs(const unsigned (&pairs)[PAIRS], int line) {
    float values[2 * PAIRS];
#pragma GCC unroll 8
    for (int each = 0; each < 2 * PAIRS; each++) {
        unsigned short bits = pairs[each / 2] >> each % 2 * 16;
        values[each] = IS_BFLOAT16 ? __uint_as_float(unsigned(bits) << 16) : half_to_float(bits);
    }
    return simulator::exchange(~0u, values, sizeof values, line);
}

template <bool IS_BFLOAT16>
UNCHECKED inline void mma_m16n8k8(float (&sums)[4], unsigned upper, unsigned lower, unsigned right, AT_LINE) {
    int lane = simulator::lane();
    auto* all = exchange_pairs<IS_BFLOAT16>({upper, lower, right}, line);
#pragma GCC unroll 4
    for (int each = 0; each < 4; each++) {
        auto *row = all + lane / 4 * 4, *column = all + (lane % 4 * 2 + each % 2) * 4;
        float sum = 0;
#pragma GCC unroll 8
        for (int k = 0; k < 8; k++) sum += row[k / 2][each / 2 * 2 + k % 2] * column[k / 2][4 + k % 2];
        sums[each] += sum;
    }
}

UNCHECKED inline void mma_m8n8k4(float (&sums)[8], unsigned left0, unsigned left1, unsigned right0, unsigned right1,
                                 AT_LINE) {
    int lane = simulator::lane();
    auto* quad_pair = exchange_pairs<false>({left0, left1, right0, right1}, line) + (lane & 12);
#pragma GCC unroll 8
    for (int each = 0; each < 8; each++) {
        const float* row = quad_pair[(lane & 17) + (each & 2)];
        const float* column = quad_pair[(each & 4) * 4 + (lane & 2) + (each & 1)] + 4;
        sums[each] += row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
    }
}
