// Widens one packed block of 64 x 64 weights to bf16, in registers. `src/pack.rs` writes the blocks.
//
// Each of a warpgroup's threads owns the 16 pairs of weights that tensor cores want from it: pair 4 s + i is a[i] of
// step s (see tensor.cuh). A block is its codes, as words [chunk][thread][up to 4], and then a record of scales for
// each four threads, which share two rows.
//
// Defined by the host: FORMAT, BLOCK_BYTES, and for AFFINE also BITS, SCALE_TYPE and GROUPS (in a block: 1 or 2).
#pragma once
#include "ring.cuh"

#define BF16 0
#define F16 1
#define F32 2
#define AFFINE 3
#define NVFP4 4
#define FP8 5
#define FP8_BLOCK 6

// WORDS words for each thread, from `from`.
template <int WORDS>
DEVICE void read_words(u32* words, const u8* from, u32 thread) {
  if constexpr (WORDS == 1) {
    words[0] = reinterpret_cast<const u32*>(from)[thread];
  } else if constexpr (WORDS == 2) {
    const uint2 two = reinterpret_cast<const uint2*>(from)[thread];
    words[0] = two.x, words[1] = two.y;
  } else {
    UNROLL for (int chunk = 0; chunk < WORDS / 4; chunk++) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[chunk * WARPGROUP + thread];
      words[4 * chunk] = four.x, words[4 * chunk + 1] = four.y, words[4 * chunk + 2] = four.z;
      words[4 * chunk + 3] = four.w;
    }
  }
}

constexpr u32 PLANE_BYTES = 4 * WARPGROUP;

DEVICE u32 both_halves(u32 half) { return half * 0x10001u; }

// (word & mask) | rest, as the one instruction that it can be.
DEVICE u32 select_bits(u32 word, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(rest));
  return word;
}

DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 add_bf16(u32 a, u32 b) { return fma_bf16(a, both_halves(0x3f80), b); }
DEVICE u32 multiply_bf16(u32 a, u32 b) { return fma_bf16(a, b, both_halves(0x8000)); }

// One half of `pair` in both halves. The assembler folds this into the instruction that uses it.
DEVICE u32 spread(u32 pair, bool high) {
  u32 low_twice, high_twice;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
      : "=r"(low_twice), "=r"(high_twice) : "r"(pair));
  return high ? high_twice : low_twice;
}

DEVICE u32 shift(u32 word, int from, int to) { return from > to ? word >> (from - to) : word << (to - from); }

// Pair `pair` of E4M3 bytes. Their bits, moved into a bf16, are the value over 2^120, subnormals too.
DEVICE u32 e4m3_pair(const u32* words, int pair) {
  const u32 word = pair % 2 ? words[pair / 2] : words[pair / 2] << 8;
  const u32 tiny = select_bits(word >> 4, both_halves(0x07f0), word & both_halves(0x8000));
  return multiply_bf16(tiny, both_halves((127 + 120) << 7));
}

#if FORMAT == BF16

DEVICE void widen(const u8* block, u32 thread, u32 (&a)[4][4]) { read_words<16>(&a[0][0], block, thread); }

#elif FORMAT == AFFINE

// Codes of 3, 5 and 6 bits are two planes, so that no code crosses a word.
constexpr int LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;

// A plane of WIDTH bits keeps pair p in word p / (16 / WIDTH), one code in each half.
template <int WIDTH>
DEVICE u32 plane_bits(const u32* words, int pair, int to) {
  return shift(words[pair / (16 / WIDTH)], pair % (16 / WIDTH) * WIDTH, to);
}

// The pair's codes as exact bf16. Seven bits under the exponent of 128 read as 128 + code.
DEVICE u32 code_pair(const u32* words, int pair) {
  const u32 low = plane_bits<LOW_BITS>(words, pair, 0);
  u32 biased = select_bits(low, both_halves(((1 << LOW_BITS) - 1) & 0x7f), both_halves(0x4300));
  if constexpr (HIGH_BITS > 0) {
    const u32 high = plane_bits<HIGH_BITS ? HIGH_BITS : 1>(words + LOW_BITS, pair, LOW_BITS);
    biased = select_bits(high, both_halves(((1 << HIGH_BITS) - 1) << LOW_BITS), biased);
  }
  if constexpr (BITS < 8) return add_bf16(biased, both_halves(0xc300));
  // The eighth bit turns 128 into 256.
  return add_bf16(add_bf16(biased, both_halves(0xc380)), select_bits(low, both_halves(0x80), both_halves(0x4300)));
}

DEVICE float widen_f16(u32 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(half)));
  return value;
}

DEVICE void widen(const u8* block, u32 thread, u32 (&a)[4][4]) {
  // A record is [group][row][scale, bias].
  constexpr int ENTRY_WORDS = SCALE_TYPE == F32 ? 2 : 1;
  u32 words[BITS], record[GROUPS * 2 * ENTRY_WORDS];
  read_words<LOW_BITS>(words, block, thread);
  if constexpr (HIGH_BITS > 0) read_words<HIGH_BITS>(words + LOW_BITS, block + LOW_BITS * PLANE_BYTES, thread);
  UNROLL for (int group = 0; group < GROUPS; group++) {
    read_words<2 * ENTRY_WORDS>(record + group * 2 * ENTRY_WORDS, block + BITS * PLANE_BYTES,
                                thread / 4 * GROUPS + group);
  }
  UNROLL for (int pair = 0; pair < 16; pair++) {
    const u32 codes = code_pair(words, pair);
    const u32* entry = record + (pair * GROUPS / 16 * 2 + pair % 2) * ENTRY_WORDS;
    if constexpr (SCALE_TYPE == BF16) {
      a[pair / 4][pair % 4] = fma_bf16(codes, spread(*entry, false), spread(*entry, true));
    } else {
      const float scale = SCALE_TYPE == F16 ? widen_f16(*entry) : __uint_as_float(*entry);
      const float bias = SCALE_TYPE == F16 ? widen_f16(*entry >> 16) : __uint_as_float(entry[ENTRY_WORDS - 1]);
      a[pair / 4][pair % 4] = pack_bf16(fmaf(low_bf16(codes), scale, bias), fmaf(high_bf16(codes), scale, bias));
    }
  }
}

#elif FORMAT == NVFP4

// A code's sign at bit 15 and magnitude at bits 8 to 6 read as its value over 2^126. Three codes of each half are
// stored a shift away from there, and the fourth in the bits that are left.
DEVICE u32 e2m1_pair(u32 word, int index) {
  if (index < 3) return word << 3 * index & both_halves(0x81c0);
  const u32 sign = word << 1 & both_halves(0x8000);
  return select_bits(word >> 5, both_halves(0x0100), select_bits(word >> 4, both_halves(0x00c0), sign));
}

// Gives weights over 2^8, exactly: scales times 2^126 would overflow. The host puts 2^8 in the row's scale.
DEVICE void widen(const u8* block, u32 thread, u32 (&a)[4][4]) {
  u32 words[4], record[2];
  read_words<4>(words, block, thread);
  read_words<2>(record, block + 4 * PLANE_BYTES, thread / 4);
  UNROLL for (int step = 0; step < 4; step++) {
    const u32 scales = multiply_bf16(e4m3_pair(record, step), both_halves((127 + 118) << 7));
    UNROLL for (int i = 0; i < 4; i++) a[step][i] = multiply_bf16(e2m1_pair(words[step], i), spread(scales, i % 2));
  }
}

#else

DEVICE void widen(const u8* block, u32 thread, u32 (&a)[4][4]) {
  u32 words[8], record[2];
  read_words<8>(words, block, thread);
  if constexpr (FORMAT == FP8_BLOCK) read_words<2>(record, block + 8 * PLANE_BYTES, thread / 4);
  UNROLL for (int pair = 0; pair < 16; pair++) {
    u32 weights = e4m3_pair(words, pair);
    if constexpr (FORMAT == FP8_BLOCK) {
      const float scale = __uint_as_float(record[pair % 2]);
      weights = pack_bf16(low_bf16(weights) * scale, high_bf16(weights) * scale);
    }
    a[pair / 4][pair % 4] = weights;
  }
}

#endif
