// Widens a block of grouped codes: each weight is bf16(fma(level, scale, bias)), from exact f32 scales and biases.
// Part of `weights.cuh`. `src/layout/grouped.rs` writes the blocks.
//
// A whole number below 2^23, read as an f32, is itself times 2^-149. So one mask makes a code ready for its FMA wherever
// it lies in the low bits, if the scale makes up for that. All of 2^149 would overflow the scales: weights come out over
// 2^64, which changes no rounding, and the host puts 2^64 in the row's scale.
//
// Defined by the host: BITS, GROUPS (in a block: 1, 2 or 4), LEVELS, SCALE_TYPE, SHIFT (of multiples), and TABLE_WORDS:
// a table's levels plus 128, four to a word.
#pragma once

// LEVELS.
#define BIASED 0
#define CENTRED 1
#define TABLE 2
// A SCALE_TYPE besides BF16 and F16.
#define MULTIPLES 3

DEVICE float power_of_two(int exponent) { return __uint_as_float(u32(127 + exponent) << 23); }

// Each of the low four nibbles of `selectors` picks one of the eight bytes of `low` and `high`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

struct Block {
  // Codes of 3, 5 and 6 bits are two planes. Put together, each code has a FIELD of a word.
  static constexpr int LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;
  static constexpr int FIELD = BITS <= 4 ? 4 : 8;
  // Nibbles are masked where they lie. Bytes are moved down.
  static constexpr bool IN_PLACE = FIELD == 4 && LEVELS != TABLE;

  // The record is one stream of bits. First come words of units, the first row's in the low half: one for each group, or
  // with MULTIPLES one for the scales and one for any biases. Then come the multiples, as [scale, bias][group][row].
  static constexpr bool NESTED = SCALE_TYPE == MULTIPLES, HAS_BIASES = LEVELS == BIASED;
  static constexpr int UNIT_WORDS = NESTED ? 1 + HAS_BIASES : GROUPS, MULTIPLE_BITS = NESTED && HAS_BIASES ? 6 : 8;
  static constexpr int RECORD_BYTES = 4 * UNIT_WORDS + (NESTED + HAS_BIASES) * 2 * GROUPS * MULTIPLE_BITS / 8;

  u32 words[BITS], record[RECORD_BYTES / 4 + 2];

  // A record lies in pieces of 16, 8, 4 and 2 bytes, each in an array of its own, so that every load is aligned.
  template <int BYTES>
  METHOD void read_piece(const u8* records, u32 quad) {
    constexpr int BEFORE = RECORD_BYTES / (2 * BYTES) * 2 * BYTES;
    const u8* piece = records + BEFORE * WARPGROUP / 4;
    if constexpr (RECORD_BYTES / BYTES % 2 == 1) {
      if constexpr (BYTES == 2) {
        record[BEFORE / 4] = reinterpret_cast<const u16*>(piece)[quad];
      } else {
        read_words<BYTES / 4>(record + BEFORE / 4, piece, quad);
      }
    }
  }

  METHOD void read(const u8* from, u32 thread) {
    read_words<LOW_BITS>(words, from, thread);
    if constexpr (HIGH_BITS > 0) read_words<HIGH_BITS>(words + LOW_BITS, from + LOW_BITS * PLANE_BYTES, thread);
    record[RECORD_BYTES / 4] = 0, record[RECORD_BYTES / 4 + 1] = 0;
    const u8* records = from + BITS * PLANE_BYTES;
    read_piece<16>(records, thread / 4), read_piece<8>(records, thread / 4);
    read_piece<4>(records, thread / 4), read_piece<2>(records, thread / 4);
  }

  // A word of a plane holds WIDTH bits of the fields of FIELD / WIDTH words.
  template <int WIDTH>
  METHOD static u32 plane_bits(const u32* plane, int word, int to) {
    constexpr u32 EACH_FIELD = FIELD == 4 ? 0x11111111u : 0x01010101u;
    return shift(plane[word / (FIELD / WIDTH)], word % (FIELD / WIDTH) * WIDTH, to) & (((1 << WIDTH) - 1) << to) * EACH_FIELD;
  }

  METHOD u32 fields(int word) const {
    const u32 low = plane_bits<LOW_BITS>(words, word, 0);
    return HIGH_BITS == 0 ? low : low | plane_bits<HIGH_BITS ? HIGH_BITS : 1>(words + LOW_BITS, word, LOW_BITS);
  }

  // Which nibble of each half of a word holds a pair. It is the same for all that share a scale.
  METHOD static int nibble_of(int pair) { return pair / 8 * 2 + pair % 2; }

  // How many bits up `code` leaves a pair's codes.
  METHOD static int raise_of(int pair) { return IN_PLACE ? 4 * nibble_of(pair) : 0; }

  // The table's entries for one half of a word of nibbles.
  METHOD static u32 look_up(u32 nibbles, int half) {
    constexpr u32 table[4] = {TABLE_WORDS};
    const u32 within = (BITS == 3 ? nibbles : nibbles & 0x77777777u) >> 16 * half;
    const u32 low = pick_bytes(table[0], table[1], within);
    const u32 choices = select_bits(nibbles >> 1, 0x44444444u, 0x32103210u) >> 16 * half;
    return BITS == 3 ? low : pick_bytes(low, pick_bytes(table[2], table[3], within), choices);
  }

  // One of a pair's two codes, times 2^(raise - 149).
  METHOD float code(int pair, int element) const {
    const u32 word = fields(pair / 2 % FIELD);
    if constexpr (IN_PLACE) {
      return __uint_as_float(word >> 16 * element & 15 << raise_of(pair));
    } else if constexpr (FIELD == 4) {
      return __uint_as_float(pick_bytes(look_up(word, element), 0, 0x4440 + nibble_of(pair)));
    } else {
      return __uint_as_float(pick_bytes(word, 0, 0x4440 + pair % 2 * 2 + element));
    }
  }

  METHOD float unit(int word, int row) const {
    const u32 bits = record[word] >> 16 * row;
    return SCALE_TYPE == BF16 ? low_bf16(bits) : widen_f16(bits);
  }

  // Multiple `index` of the record, less `offset`, times 2^exponent.
  METHOD float multiple(int index, int offset, int exponent) const {
    const int half = 2 * UNIT_WORDS + index * MULTIPLE_BITS / 16, place = index * MULTIPLE_BITS % 16;
    const u32 window = half % 2 ? __funnelshift_r(record[half / 2], record[half / 2 + 1], 16) : record[half / 2];
    const float tiny = __uint_as_float(window & ((1 << MULTIPLE_BITS) - 1) << place);
    const float gain = power_of_two(149 - place + exponent);
    return offset == 0 ? tiny * gain : fmaf(tiny, gain, -offset * power_of_two(exponent));
  }

  // An entry is `2 * group + row`. With more than one group, all the pairs of an entry have one raise.
  METHOD static int raise_of_entry(int entry) { return raise_of(entry / 2 * 16 / GROUPS + entry % 2); }

  // The bias of a format that stores none, which takes a code's offset away.
  METHOD static float offset_bias(float scale, int raise) {
    return -scale * __uint_as_float((LEVELS == TABLE ? 128 : 1 << BITS - 1) << raise);
  }

  // The scale times 2^(85 - raise). Like the bias over 2^64, it does not round.
  METHOD float scale(int entry, int raise) const {
    if constexpr (!NESTED) return unit(entry / 2, entry % 2) * power_of_two(85 - raise);
    return unit(0, entry % 2) * power_of_two(107) * multiple(entry, HAS_BIASES ? 0 : 128, -22 - raise - SHIFT);
  }

  METHOD float stored_bias(int entry) const {
    return -unit(NESTED ? 1 : entry / 2, entry % 2) * multiple(NESTED * 2 * GROUPS + entry, 0, -64);
  }

  // `scale_of(entry, raise)` and `bias_of(entry)` give this block's `scale` and `stored_bias`.
  template <typename Scale, typename Bias>
  METHOD void widen_with(u32 (&a)[4][4], Scale scale_of, Bias bias_of) const {
    UNROLL for (int pair = 0; pair < 16; pair++) {
      const int raise = raise_of(pair), entry = 2 * (pair * GROUPS / 16) + pair % 2;
      const float scale = scale_of(entry, raise);
      const float bias = HAS_BIASES ? bias_of(entry) : offset_bias(scale, raise);
      a[pair / 4][pair % 4] = pack_bf16(fmaf(code(pair, 0), scale, bias), fmaf(code(pair, 1), scale, bias));
    }
  }

  METHOD void widen(u32 (&a)[4][4]) const {
    widen_with(a, [&](int entry, int raise) { return scale(entry, raise); }, [&](int entry) { return stored_bias(entry); });
  }
};

// Nested scales take a quarter of a block's instructions, and four threads need the same ones. So in a slot of several
// blocks each of the four works out those of one block, and hands them to the others.
#if SCALE_TYPE == MULTIPLES && GROUPS > 1 && SLOT_BLOCKS > 1 && TILE_ROWS <= 32
#define SHARES_FACTORS

struct SlotFactors {
  float scales[2 * GROUPS], biases[2 * GROUPS];

  METHOD void read(const u8* slot, u32 thread) {
    Block own;
    own.read(slot + thread % SLOT_BLOCKS * BLOCK_BYTES, thread);
    UNROLL for (int entry = 0; entry < 2 * GROUPS; entry++) {
      scales[entry] = own.scale(entry, Block::raise_of_entry(entry));
      if constexpr (Block::HAS_BIASES) biases[entry] = own.stored_bias(entry);
    }
  }

  METHOD void widen(u32 (&a)[4][4], const Block& block, u32 index) const {
    SlotFactors its;
    UNROLL for (int entry = 0; entry < 2 * GROUPS; entry++) {
      its.scales[entry] = __shfl_sync(ALL_LANES, scales[entry], index, 4);
      if constexpr (Block::HAS_BIASES) its.biases[entry] = __shfl_sync(ALL_LANES, biases[entry], index, 4);
    }
    block.widen_with(a, [&](int entry, int) { return its.scales[entry]; }, [&](int entry) { return its.biases[entry]; });
  }
};
#endif
