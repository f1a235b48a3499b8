// Vectors as wide as the processor's, and their conversions to and from 16 bits. They are the compiler's own vector
// types, so `a * b + c`, `a > b` and `a[lane]` work on every processor. Intrinsics are only for what compiles badly.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define LANES 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define LANES 8
#define X86(name) _mm256_##name
#else
#define LANES 4
#endif
#ifdef X86
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define VECTORS(size) (((size) + LANES - 1) / LANES)

// A pointer to any of these may be unaligned. A cast from one to another keeps the bits.
typedef float floats __attribute__((vector_size(4 * LANES), aligned(1)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint32_t uints __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1)));
#if LANES == 16
typedef __m512i x86_ints;
typedef __m256i x86_halves;
#elif LANES == 8
typedef __m256i x86_ints;
typedef __m128i x86_halves;
#endif

#if LANES == 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

// Lane `n` of the result is lane `source(n)` of the two vectors, laid end to end.
#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ints){EACH_LANE(source)})
#endif
#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
#define SAME(lane) lane

enum dtype { FLOAT32, BFLOAT16, FLOAT16 };  // as cc.DTYPES

INLINE int size_of(int dtype) { return dtype == FLOAT32 ? 4 : 2; }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE ints lane_numbers(void) { return (ints){EACH_LANE(SAME)}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }

// `mask` is the result of a comparison.
INLINE floats where(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

// `b` if either is NaN.
INLINE floats maximum(floats a, floats b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    return where(a > b, a, b);
#endif
}

INLINE float sum_lanes(floats values) {
#if LANES == 16
    return _mm512_reduce_add_ps(values);
#elif LANES == 8
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
#else
    return (values[0] + values[2]) + (values[1] + values[3]);
#endif
}

INLINE float max_lanes(floats values) {
#if LANES == 16
    return _mm512_reduce_max_ps(values);
#else
    float most = values[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) most = MAX(values[lane], most);
    return most;
#endif
}

INLINE uints widen(halves bits) {
#ifdef X86
    return (uints)X86(cvtepu16_epi32)((x86_halves)bits);
#else
    return __builtin_convertvector(bits, uints);
#endif
}

INLINE floats from_halves(halves bits, int dtype) {
    if (dtype == BFLOAT16) return (floats)(widen(bits) << 16);
#ifdef X86
    return X86(cvtph_ps)((x86_halves)bits);
#else
    uints wide = widen(bits), size = (wide & 0x7fff) << 13;
    floats value = where(size >= 0x7c00 << 13, (floats)(size | 0x7f800000), (floats)size * 0x1p112f);
    return (floats)((uints)value | (wide & 0x8000) << 16);
#endif
}

// This and `to_halves` round to the nearest, and ties to even, as PyTorch does.
INLINE floats round_to_bfloat16(floats values) {
    uints bits = (uints)values;
    return where(values == values, (floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000), splat(NAN));
}

INLINE halves to_halves(floats values, int dtype) {
    if (dtype == BFLOAT16) {
        uints rounded = (uints)round_to_bfloat16(values) >> 16;
#if LANES == 8
        return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)rounded),
                                        _mm256_extracti128_si256((__m256i)rounded, 1));
#else
        return __builtin_convertvector(rounded, halves);
#endif
    }
#ifdef X86
    return (halves)X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
#else
    uints bits = (uints)values, size = bits & 0x7fffffff;
    uints normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uints tiny = (uints)((floats)size + 0.5f) - 0x3f000000;  // the addition does the rounding
    uints huge = 0x7c00 | ((uints)(size > 0x7f800000) & 0x200);
    floats chosen = where(size < 113u << 23, (floats)tiny, where(size < 143u << 23, (floats)normal, (floats)huge));
    return __builtin_convertvector((uints)chosen | (bits >> 16 & 0x8000), halves);
#endif
}

// The values that a tensor of this dtype would hold.
INLINE floats round_to(floats values, int dtype) {
    if (dtype == BFLOAT16) return round_to_bfloat16(values);
    return dtype == FLOAT32 ? values : from_halves(to_halves(values, dtype), dtype);
}

// LANES elements of an array of `dtype`, from `index` on.
INLINE floats load(const void *array, int64_t index, int dtype) {
    if (dtype == FLOAT32) return *(const floats *)((const float *)array + index);
    return from_halves(*(const halves *)((const uint16_t *)array + index), dtype);
}

INLINE void store(void *array, int64_t index, int dtype, floats values) {
    if (dtype == FLOAT32) *(floats *)((float *)array + index) = values;
    else *(halves *)((uint16_t *)array + index) = to_halves(values, dtype);
}

// For the end of a row: these touch at most `count` elements. The other lanes are loaded as zeros.
INLINE floats load_some(const void *array, int64_t index, int dtype, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(array, index, dtype);
    floats part = {0};
    memcpy(&part, (const char *)array + index * size_of(dtype), count * size_of(dtype));
    return load(&part, 0, dtype);
}

INLINE void store_some(void *array, int64_t index, int dtype, floats values, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(array, index, dtype, values);
    floats part;
    store(&part, 0, dtype, values);
    memcpy((char *)array + index * size_of(dtype), &part, count * size_of(dtype));
}

INLINE float load_one(const void *array, int64_t index, int dtype) {
    if (dtype == FLOAT32) return ((const float *)array)[index];
    return from_halves((halves){((const uint16_t *)array)[index]}, dtype)[0];
}

INLINE void store_one(void *array, int64_t index, int dtype, float value) {
    if (dtype == FLOAT32) ((float *)array)[index] = value;
    else ((uint16_t *)array)[index] = to_halves(splat(value), dtype)[0];
}

// e to the x, within 2 units in the last place. It is 0 below -87, and infinite above 88.
INLINE floats exponential(floats x) {
    floats shifted = x * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;  // rounded to a whole number
    floats rest = x - power * 0.693359375f + power * 2.12194440e-4f, series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int n = 0; n < 7; n++) series = series * rest + terms[n];
    floats result = series * (floats)(((uints)shifted + 127) << 23);
    return where(x < -87.0f, splat(0), where(x > 88.0f, splat(INFINITY), result));
}

// log(1 + e to the x), by the series of artanh, which keeps a small result exact.
INLINE floats softplus(floats x) {
    floats small = exponential(where(x > 0, -x, x)), ratio = small / (2 + small), series = {0};
    UNROLL for (int n = 15; n > 0; n -= 2) series = series * ratio * ratio + 1.0f / n;
    return maximum(splat(0), x) + 2 * ratio * series;
}
