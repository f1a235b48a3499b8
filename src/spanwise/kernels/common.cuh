// Comes before every kernel in CUDA C. NVRTC has no headers of its own, and a user may have no toolkit.

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define INFINITY __uint_as_float(0x7f800000)
constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

#ifdef __CUDACC__  // instructions that C has no words for
INLINE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// The 16-bit floats are only stored. Arithmetic is in float32, which is fast on every card.
struct half {
    u16 bits;
    half() = default;
    INLINE explicit half(float value) : bits(float_to_half(value)) {}
    INLINE explicit operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
    u16 bits;
    bfloat16() = default;
    INLINE explicit bfloat16(float value) {
        u32 wide = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, and ties to even
    }
    INLINE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

template <class Item>
INLINE float rounded(float value) {
    return float(Item(value));
}

template <class First, class Second>
__device__ constexpr First ceil_div(First total, Second part) {
    return (total + part - 1) / part;
}

// Neighbours that are loaded or stored at once. Their address must be a multiple of their size, or of 16.
template <class Item, int COUNT>
struct alignas(sizeof(Item) * COUNT < 16 ? sizeof(Item) * COUNT : 16) Vector {
    Item items[COUNT];
    INLINE Item& operator[](int index) { return items[index]; }
    INLINE const Item& operator[](int index) const { return items[index]; }
};

template <class To, class From>
INLINE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The same bytes as whole words. The compiler would split an access to narrower items.
template <int BYTES>
struct Words {
    using Type = Vector<u32, BYTES / 4>;
};
template <>
struct Words<2> {
    using Type = u16;
};
template <>
struct Words<1> {
    using Type = u8;
};

template <int COUNT, class Item>
INLINE Vector<Item, COUNT> load(const Item* address) {
    auto words = *reinterpret_cast<const typename Words<sizeof(Item) * COUNT>::Type*>(address);
    return bit_cast<Vector<Item, COUNT>>(words);
}

template <class Item, int COUNT>
INLINE void store(Item* address, const Vector<Item, COUNT>& vector) {
    using Type = typename Words<sizeof vector>::Type;
    *reinterpret_cast<Type*>(address) = bit_cast<Type>(vector);
}

// Each group of LANES neighbouring lanes gets its own result. The whole warp must call these.
template <int LANES = WARP>
INLINE float warp_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = WARP>
INLINE float warp_max(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// All threads of a block of one dimension and of whole warps call this, and all get the sum.
INLINE float block_sum(float value) {
    __shared__ float of_warps[WARP];
    value = warp_sum(value);
    if (blockDim.x == WARP) return value;
    __syncthreads();  // an earlier call may still be reading
    int lane = threadIdx.x % WARP;
    if (lane == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? of_warps[lane] : 0.0f);
}
