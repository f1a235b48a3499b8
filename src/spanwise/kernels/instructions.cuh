// Instructions that C has no words for. A pair is two 16-bit floats in a word, with the first in its low half.
#ifdef __CUDACC__

// (bits & mask) ^ other. With two constants, the compiler would make two instructions of it.
INLINE u32 masked_xor(u32 bits, u32 mask, u32 other) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(other));
    return bits;
}

// `__byte_perm`, without the instruction that masks a selector. Its four low digits must be below 8.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(low), "r"(high));
    return selector;
}

// For pairs of float16. Capability 6.1 runs it at 1/64 of float32's rate.
INLINE u32 fma_halves(u32 first, u32 second, u32 addend) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(addend));
    return first;
}

// From capability 8.0.
INLINE u32 pair_of_bfloat16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// A warp's product of 16 by 8 and 8 by 8, from capability 7.5, and from 8.0 in bfloat16.
template <bool IS_BFLOAT16>
INLINE void mma_m16n8k8(float (&sums)[4], u32 upper, u32 lower, u32 right) {
#define MMA(types)                                                                                             \
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
                 : "r"(upper), "r"(lower), "r"(right))
    if constexpr (IS_BFLOAT16) MMA("bf16.bf16");
    else MMA("f16.f16");
#undef MMA
}

// A warp's four products of 8 by 4 and 4 by 8, for capability 7.0.
INLINE void mma_m8n8k4(float (&sums)[8], u32 left0, u32 left1, u32 right0, u32 right1) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
                 "{%0,%1,%2,%3,%4,%5,%6,%7};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]), "+f"(sums[4]), "+f"(sums[5]),
                   "+f"(sums[6]), "+f"(sums[7])
                 : "r"(left0), "r"(left1), "r"(right0), "r"(right1));
}

#endif
