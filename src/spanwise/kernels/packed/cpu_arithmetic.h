// How the CPU's products multiply. cpu_product.py defines these macros:
//   DTYPE       of the inputs, the bias and the outputs
//   CODE        how a weight is stored: FULL_SIZE, or a packing's code
//   STORED      the dtype of full-size weights, or of a packing's scales, which may also be one of the bytes below
//   GROUP       the columns that share a scale: a power of two from 16 on, or 0 for a whole row
//   ZEROS       whether each scale has a zero point
//   MINS        whether each scale, and each super-scale, is followed by a min
//   SUPER       the dtype of the super-scales, or NONE
//   SUPER_GROUP the columns that share one: a multiple of 128, or 0 for a whole row
//   IQ4_VALUES  as in layout.py
//   TRANSPOSED  whether full-size weights are stored as (columns, rows)
//
// Weights and inputs are both turned into 32-bit words, a chunk of columns at a time. A word holds one float, two
// bfloat16 numbers or four bytes: the most that this processor multiplies at once, as precisely as DTYPE asks.
#pragma once
#include "vectors.h"

enum { FULL_SIZE, UINT4, UINT5, UINT6, INT8, FP8, FP4, IQ4 };
enum { EXPONENT = FLOAT16 + 1, INTEGER, E4M3, NONE };
enum { FLOATS = 1, PAIRS = 2, BYTES = 4 };  // each is also the number of columns in a word
// Without VNNI, products of bytes add up in 16 bits. Unsigned 8-bit codes would overflow those even in one step.
enum { WIDE_SUMS, NARROW_SUMS, SIGNED_WEIGHTS };

#if LANES == 16 && defined(__AVX512VNNI__)
#define DOT_BYTES _mm512_dpbusd_epi32
#elif LANES == 8 && defined(__AVXVNNI__)
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#endif

enum {
    HIGH_BITS = CODE == UINT5 ? 1 : CODE == UINT6 ? 2 : 0,
    SIGNED_CODES = CODE == INT8 || CODE == IQ4,
    OFFSETS_VARY = ZEROS || MINS,
    FITS_BYTES = LANES > 4 && CODE != FULL_SIZE && CODE != FP8,
#ifdef DOT_BYTES
    BYTE_SUMS = WIDE_SUMS,
#else
    BYTE_SUMS = SIGNED_CODES ? SIGNED_WEIGHTS : NARROW_SUMS,
#endif
#if LANES == 16 && defined(__AVX512BF16__)
    FITS_PAIRS = CODE == FULL_SIZE && (int)STORED == BFLOAT16 && DTYPE == BFLOAT16 && !TRANSPOSED,
#else
    FITS_PAIRS = 0,
#endif
    WORD = FITS_BYTES && DTYPE != FLOAT32 ? BYTES : FITS_PAIRS ? PAIRS : FLOATS,
    CHUNK = 8 * LANES,              // columns
    PARTS = 8 / WORD,               // the vectors of words in a chunk
    BLOCK = GROUP == 16 ? 16 : 32,  // the inputs that are rounded to bytes with one scale
    BLOCK_LANES = BLOCK / 8,
};

// Full-size columns are in their own order. Of packed ones, lane `n` of every part has some of columns 8n to 8n + 7,
// so that one vector of scales serves the whole chunk. Only bytes have scales and offsets.
typedef struct {
    ints parts[PARTS];
    floats scales[WORD == BYTES];
    // For weights, what is subtracted from a code times its scale. For inputs, minus each block's sum, in its first
    // lane: as a float if OFFSETS_VARY, and otherwise as an integer, times the zero point that all weights have.
    floats offsets[WORD == BYTES];
} Chunk;
enum { CHUNK_WORDS = sizeof(Chunk) / 4 };

// Deals the words of `count` vectors out like cards: word `n` goes to vector `n % count`. For LANES, it transposes.
INLINE void deal(ints *vectors, int count) {
    UNROLL for (int round = 0; round < __builtin_ctz(count); round++) {
        ints dealt[16];
        UNROLL for (int n = 0; n < count / 2; n++) {
            dealt[n] = SHUFFLE(vectors[2 * n], vectors[2 * n + 1], EVEN);
            dealt[count / 2 + n] = SHUFFLE(vectors[2 * n], vectors[2 * n + 1], ODD);
        }
        UNROLL for (int n = 0; n < count; n++) vectors[n] = dealt[n];
    }
}

// A vector that begins with `count` bytes, or as many as it holds, and has zeros after them. It reads no others.
INLINE ints load_bytes(const void *from, int64_t count) {
    typedef int64_t longs __attribute__((vector_size(4 * LANES)));
    if (count >= 4 * LANES) return *(const ints *)from;
    if (__builtin_constant_p(count) && count > 0 && count <= 8) {
        int64_t few = 0;
        memcpy(&few, from, count);
        return (ints)(longs){few};
    }
#if LANES == 16
    return (ints)_mm512_maskz_loadu_epi8((1ull << MAX(count, 0)) - 1, from);
#else
#if LANES == 8
    if (count == 16) return (ints)_mm256_zextsi128_si256(_mm_loadu_si128(from));
#endif
    ints some = {0};
    if (count > 0) memcpy(&some, from, count);
    return some;
#endif
}

// The numbers that a vector begins with, as floats.
INLINE floats leading(ints bytes, int dtype) {
    union { ints whole; halves first; } vector = {bytes};
    return dtype == FLOAT32 ? (floats)bytes : from_halves(vector.first, dtype);
}

// Like `load_some`, but `count` may be 0 or less.
INLINE floats load_up_to(const void *array, int64_t index, int dtype, int64_t count) {
    if (count >= LANES) return load(array, index, dtype);
    return leading(load_bytes((const char *)array + index * size_of(dtype), count * size_of(dtype)), dtype);
}

// Up to LANES signed bytes, one in each lane.
INLINE ints load_signed_bytes(const void *from, int64_t count) {
    union { ints whole; int8_t bytes[LANES]; int64_t first __attribute__((vector_size(16))); } vector = {
        load_bytes(from, count)};
#ifdef X86
    return (ints)X86(cvtepi8_epi32)((__m128i)vector.first);
#else
    return (ints){vector.bytes[0], vector.bytes[1], vector.bytes[2], vector.bytes[3]};
#endif
}

// `sums + weights * inputs` for floats or pairs, where each lane adds up the columns of its word.
INLINE floats multiply_add(floats sums, ints weights, ints inputs) {
#if LANES == 16 && defined(__AVX512BF16__)
    if (WORD == PAIRS) return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
#endif
    return sums + (floats)weights * (floats)inputs;
}

// The same for bytes. The inputs are signed. At most BYTE_STEPS of these go between `begin` and `end`.
INLINE ints multiply_add_bytes(ints sums, ints weights, ints inputs) {
#ifdef DOT_BYTES
    sums = (ints)DOT_BYTES((x86_ints)sums, (x86_ints)weights, (x86_ints)inputs);
#elif defined(X86)
    x86_ints w = (x86_ints)weights, x = (x86_ints)inputs;
    if ((int)BYTE_SUMS == SIGNED_WEIGHTS) {
#if LANES == 16
        x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
#else
        x = _mm256_sign_epi8(x, w);
#endif
        sums += (ints)X86(madd_epi16)(X86(maddubs_epi16)(X86(abs_epi8)(w), x), X86(set1_epi16)(1));
    } else {
        sums = (ints)X86(add_epi16)((x86_ints)sums, X86(maddubs_epi16)(w, x));
    }
    __asm__("" : "+v"(sums));  // or the compiler reorders the additions, and runs out of registers
#endif
    return sums;
}

enum { BYTE_STEPS = CODE == FP4 ? 4 : 8 >> HIGH_BITS };  // each adds up to 2 * 127 * the largest code to a narrow sum

INLINE ints begin(ints total) { return (int)BYTE_SUMS == NARROW_SUMS ? (ints){0} : total; }

INLINE ints end(ints sums, ints total) {
#ifdef X86
    if ((int)BYTE_SUMS == NARROW_SUMS) return total + (ints)X86(madd_epi16)((x86_ints)sums, X86(set1_epi16)(1));
#endif
    return sums;
}

// What a block's sum of bytes starts from, and what it comes to in units of the inputs' scale.
INLINE ints block_start(floats input_offsets) { return OFFSETS_VARY ? (ints){0} : (ints)input_offsets; }
INLINE floats block_sum(ints total, floats scales, floats offsets, floats input_offsets) {
    return OFFSETS_VARY ? to_floats(total) * scales + offsets * input_offsets : to_floats(total) * scales;
}
