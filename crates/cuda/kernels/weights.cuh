// Widens one packed block of 64 x 64 weights to bf16, in registers. `src/layout/pack.rs` writes the blocks.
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
#define GROUPED 7
#define MXFP4 8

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

DEVICE u32 multiply_bf16(u32 a, u32 b) { return fma_bf16(a, b, both_halves(0x8000)); }

// One half of `pair` in both halves. The assembler folds this into the instruction that uses it.
DEVICE u32 spread(u32 pair, bool high) {
  u32 low_twice, high_twice;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
      : "=r"(low_twice), "=r"(high_twice) : "r"(pair));
  return high ? high_twice : low_twice;
}

DEVICE u32 shift(u32 word, int from, int to) { return from > to ? word >> (from - to) : word << (to - from); }

DEVICE float widen_f16(u32 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(half)));
  return value;
}

// One of the four pairs of E2M1 codes in a word. A sign at bit 15 and a magnitude at bits 8 to 6 read as the code's value
// over 2^126. Three pairs are stored a shift away from their places. The fourth has the bits that are left.
DEVICE u32 e2m1_pair(u32 word, int index) {
  if (index < 3) return word << 3 * index & both_halves(0x81c0);
  const u32 sign = word << 1 & both_halves(0x8000);
  return select_bits(word >> 5, both_halves(0x0100), select_bits(word >> 4, both_halves(0x00c0), sign));
}

// `Block` is a thread's part of a block as stored: `read` loads it, and `widen` gives its weights.
// FP8 weights that meet FP8 inputs need no widening either, and are laid out as if each two were a bf16.
#if FORMAT == BF16

struct Block {
  u32 words[16];

  METHOD void read(const u8* from, u32 thread) { read_words<16>(words, from, thread); }

  METHOD void widen(u32 (&a)[4][4]) const {
    UNROLL for (int pair = 0; pair < 16; pair++) a[pair / 4][pair % 4] = words[pair];
  }
};

#elif FORMAT == AFFINE

// An integer below 256, read as a bf16, is itself times 2^-133. So one mask and one FMA widen a pair, given scales that
// make up for that. All of 2^133 would overflow them: weights come out over 2^32, which changes no rounding, and the
// host puts 2^32 in the row's scale. It also stores bf16 scales and biases with their factors.
struct Block {
  // Codes of 3, 5 and 6 bits are two planes, so that no code crosses a word.
  static constexpr int LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;
  // The second row's codes stay this many bits up where they fit, which saves a shift.
  static constexpr int RAISE = BITS <= 4 ? LOW_BITS : 0;
  static constexpr int ENTRY_WORDS = SCALE_TYPE == F32 ? 2 : 1;

  // The record is [group][row][scale, bias].
  u32 words[BITS], record[GROUPS * 2 * ENTRY_WORDS];

  METHOD void read(const u8* from, u32 thread) {
    read_words<LOW_BITS>(words, from, thread);
    if constexpr (HIGH_BITS > 0) read_words<HIGH_BITS>(words + LOW_BITS, from + LOW_BITS * PLANE_BYTES, thread);
    UNROLL for (int group = 0; group < GROUPS; group++) {
      read_words<2 * ENTRY_WORDS>(record + group * 2 * ENTRY_WORDS, from + BITS * PLANE_BYTES, thread / 4 * GROUPS + group);
    }
  }

  // A plane of WIDTH bits keeps pair p in word p / (16 / WIDTH), one code in each half.
  template <int WIDTH>
  METHOD static u32 plane_bits(const u32* plane, int pair, int to) {
    return shift(plane[pair / (16 / WIDTH)], pair % (16 / WIDTH) * WIDTH, to) & both_halves(((1 << WIDTH) - 1) << to);
  }

  METHOD void widen(u32 (&a)[4][4]) const {
    UNROLL for (int pair = 0; pair < 16; pair++) {
      const int raise = pair % 2 * RAISE;
      u32 codes = plane_bits<LOW_BITS>(words, pair, raise);
      if constexpr (HIGH_BITS > 0) codes |= plane_bits<HIGH_BITS ? HIGH_BITS : 1>(words + LOW_BITS, pair, raise + LOW_BITS);
      const u32* entry = record + (pair * GROUPS / 16 * 2 + pair % 2) * ENTRY_WORDS;
      if constexpr (SCALE_TYPE == BF16) {
        a[pair / 4][pair % 4] = fma_bf16(codes, spread(*entry, false), spread(*entry, true));
      } else {
        const float scale = (SCALE_TYPE == F16 ? widen_f16(*entry) : __uint_as_float(*entry)) * (0x1p101f / (1 << raise));
        const float bias = (SCALE_TYPE == F16 ? widen_f16(*entry >> 16) : __uint_as_float(entry[ENTRY_WORDS - 1])) * 0x1p-32f;
        a[pair / 4][pair % 4] = pack_bf16(fmaf(low_bf16(codes), scale, bias), fmaf(high_bf16(codes), scale, bias));
      }
    }
  }
};

#elif FORMAT == GROUPED

#include "grouped.cuh"

#elif FORMAT == MXFP4

// The grouped layout whose codes are E2M1 and whose scales are bf16, so that one FMA widens a pair. It gives the bits that
// `grouped.cuh` would: weights over 2^64, and no minus zero. The host stores the scales with their factor.
struct Block {
  u32 words[4], record[2];

  METHOD void read(const u8* from, u32 thread) {
    read_words<4>(words, from, thread);
    read_words<2>(record, from + 4 * PLANE_BYTES, thread / 4);
  }

  METHOD void widen(u32 (&a)[4][4]) const {
    UNROLL for (int step = 0; step < 4; step++) {
      UNROLL for (int i = 0; i < 4; i++) a[step][i] = fma_bf16(e2m1_pair(words[step], i), spread(record[step / 2], i % 2), 0);
    }
  }
};

#elif FORMAT == NVFP4

// Scales times 2^126 would overflow: weights come out over 2^20, exactly, and the host puts 2^20 in the row's scale.
struct Block {
  u32 words[4], record[2];

  METHOD void read(const u8* from, u32 thread) {
    read_words<4>(words, from, thread);
    read_words<2>(record, from + 4 * PLANE_BYTES, thread / 4);
  }

  // A scale is stored as the five low exponent bits and three mantissa bits of itself times 2^106, which is never zero
  // or negative: the host moves that into the codes.
  METHOD void widen(u32 (&a)[4][4]) const {
    UNROLL for (int step = 0; step < 4; step++) {
      const u32 scales = select_bits(shift(record[step / 2], step % 2 * 8, 4), both_halves(0x0ff0), both_halves(0x7000));
      UNROLL for (int i = 0; i < 4; i++) a[step][i] = multiply_bf16(e2m1_pair(words[step], i), spread(scales, i % 2));
    }
  }
};

#else

struct Block {
  u32 words[8], record[2];

  METHOD void read(const u8* from, u32 thread) {
    read_words<8>(words, from, thread);
    if constexpr (FORMAT == FP8_BLOCK) read_words<2>(record, from + 8 * PLANE_BYTES, thread / 4);
  }

  METHOD void widen(u32 (&a)[4][4]) const {
    UNROLL for (int pair = 0; pair < 16; pair++) {
      // An E4M3's bits, moved into a bf16, are its value over 2^120, subnormals too.
      const u32 word = pair % 2 ? words[pair / 2] : words[pair / 2] << 8;
      const u32 tiny = select_bits(word >> 4, both_halves(0x07f0), word & both_halves(0x8000));
      u32 weights = multiply_bf16(tiny, both_halves((127 + 120) << 7));
      if constexpr (FORMAT == FP8_BLOCK) {
        const float scale = __uint_as_float(record[pair % 2]);
        weights = pack_bf16(low_bf16(weights) * scale, high_bf16(weights) * scale);
      }
      a[pair / 4][pair % 4] = weights;
    }
  }
};

#endif

// What the blocks of one slot of a product's ring share, which for most formats is nothing. Whole warps use it.
#ifndef SHARES_FACTORS
struct SlotFactors {
  METHOD void read(const u8*, u32) {}
  METHOD void widen(u32 (&a)[4][4], const Block& block, u32) const { block.widen(a); }
};
#endif
