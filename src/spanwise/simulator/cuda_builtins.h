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

using Floats4 = float __attribute__((vector_size(16)));
#define ALWAYS_INLINE __attribute__((always_inline)) inline

#ifdef __F16C__
using Halves8 = short __attribute__((vector_size(16)));
using Longs2 = unsigned long __attribute__((vector_size(16)));
ALWAYS_INLINE Floats4 widened(unsigned long halves) { return __builtin_ia32_vcvtph2ps((Halves8)Longs2{halves}); }
ALWAYS_INLINE unsigned long narrowed(Floats4 values) { return ((Longs2)__builtin_ia32_vcvtps2ph(values, 0))[0]; }
#else
using Halves4 = _Float16 __attribute__((vector_size(8)));
ALWAYS_INLINE Floats4 widened(unsigned long halves) { return __builtin_convertvector((Halves4)halves, Floats4); }
ALWAYS_INLINE unsigned long narrowed(Floats4 values) { return (unsigned long)__builtin_convertvector(values, Halves4); }
#endif
ALWAYS_INLINE float half_to_float(unsigned short bits) { return widened(bits)[0]; }
ALWAYS_INLINE unsigned short float_to_half(float value) { return narrowed(Floats4{value}); }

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

// instructions.cuh. The fragments are laid out as in the PTX manual.

inline unsigned masked_xor(unsigned bits, unsigned mask, unsigned other) { return (bits & mask) ^ other; }

inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
    return selector & 0x8888 ? ~0u : __byte_perm(low, high, selector);  // a byte's sign isn't simulated
}

inline unsigned fma_halves(unsigned first, unsigned second, unsigned addend) {
    return narrowed(widened(first) * widened(second) + widened(addend));
}

UNCHECKED inline unsigned pair_of_bfloat16(float low, float high) {
    unsigned first = __float_as_uint(low), second = __float_as_uint(high);
    return (first + 0x7fff + (first >> 16 & 1)) >> 16 | (second + 0x7fff + (second >> 16 & 1)) >> 16 << 16;
}

// Hands the warp four numbers of the left operand and four of the right, and returns each lane's.
template <bool IS_BFLOAT16>
UNCHECKED inline auto exchange_fragments(unsigned long left, unsigned long right, int line) {
    using Shorts4 = unsigned short __attribute__((vector_size(8)));
    using Words4 = unsigned __attribute__((vector_size(16)));
    Floats4 values[] = {IS_BFLOAT16 ? Floats4(__builtin_convertvector((Shorts4)left, Words4) << 16) : widened(left),
                        IS_BFLOAT16 ? Floats4(__builtin_convertvector((Shorts4)right, Words4) << 16) : widened(right)};
    return (const Floats4(*)[2])simulator::exchange(~0u, values, sizeof values, line);
}

template <bool IS_BFLOAT16>
UNCHECKED inline void mma_m16n8k8(float (&sums)[4], unsigned upper, unsigned lower, unsigned right, AT_LINE) {
    int lane = simulator::lane();
    auto* all = exchange_fragments<IS_BFLOAT16>((unsigned long)lower << 32 | upper, 0x100000001ul * right, line);
    auto *rows = all + lane / 4 * 4, *columns = all + lane % 4 * 8;
    Floats4 even = {}, odd = {};  // columns
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) even += rows[k][0] * columns[k][1], odd += rows[k][0] * columns[4 + k][1];
    sums[0] += even[0] + even[1], sums[1] += odd[0] + odd[1], sums[2] += even[2] + even[3], sums[3] += odd[2] + odd[3];
}

UNCHECKED inline void mma_m8n8k4(float (&sums)[8], unsigned long left0, unsigned long left1, unsigned long right0,
                                 unsigned long right1, AT_LINE) {
    int lane = simulator::lane();
    auto* quad_pair = exchange_fragments<false>(left1 << 32 | left0, right1 << 32 | right0, line) + (lane & 12);
#pragma GCC unroll 8
    for (int each = 0; each < 8; each++) {
        int row = (lane & 17) + (each & 2), column = (each & 4) * 4 + (lane & 2) + (each & 1);
        Floats4 terms = quad_pair[row][0] * quad_pair[column][1];
        sums[each] += terms[0] + terms[1] + terms[2] + terms[3];
    }
}
