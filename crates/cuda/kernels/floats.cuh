// Reading and writing f32 activations, which a product may have left in parts.
#pragma once
#include "common.cuh"

// Eight neighbouring columns of one row.
struct Octet {
  float at[8];
};

#define EACH(expression) \
  [&] { Octet result; UNROLL for (int i = 0; i < 8; i++) result.at[i] = (expression); return result; }()

DEVICE Octet join(float4 low, float4 high) { return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}; }

DEVICE uint4 to_bf16(const Octet& x) {
  return make_uint4(pack_bf16(x.at[0], x.at[1]), pack_bf16(x.at[2], x.at[3]), pack_bf16(x.at[4], x.at[5]),
                    pack_bf16(x.at[6], x.at[7]));
}

// The inverse, for 16 bytes that were loaded as floats.
DEVICE Octet from_bf16(float4 loaded) {
  const u32 pairs[4] = {__float_as_uint(loaded.x), __float_as_uint(loaded.y), __float_as_uint(loaded.z), __float_as_uint(loaded.w)};
  return EACH(i % 2 ? high_bf16(pairs[i / 2]) : low_bf16(pairs[i / 2]));
}

// How a thread's octet moves.
enum class Move {
  BY_FLOATS,
  // In two halves of 16 bytes, which must be aligned.
  BY_HALVES,
  // L2 moves whole sectors of 32 bytes, so an octet that goes by halves crosses twice. If each odd lane's octet follows
  // its even neighbour's, the two lanes move the first together and then the second. The whole warp must take part.
  BY_PAIRS,
};

// Turns what a lane moves BY_PAIRS into its own octet, or back: the even lane's high half and the odd lane's low half
// change places.
DEVICE Octet swap_in_pair(Octet x) {
  const bool is_odd = threadIdx.x % 2;
  UNROLL for (int i = 0; i < 4; i++) {
    const float taken = __shfl_xor_sync(ALL_LANES, is_odd ? x.at[i] : x.at[i + 4], 1);
    x.at[i] = is_odd ? taken : x.at[i], x.at[i + 4] = is_odd ? x.at[i + 4] : taken;
  }
  return x;
}

// Where a lane's two halves lie, in floats from its octet.
template <Move MOVE>
DEVICE int half_offset(int half) {
  return MOVE == Move::BY_PAIRS ? 8 * half - 4 * int(threadIdx.x % 2) : 4 * half;
}

// What a lane has loaded. No load is moved ahead of a shuffle, so a kernel asks for all its octets before it takes any.
template <Move MOVE>
struct Loaded {
  Octet floats;

  METHOD Octet take() const { return MOVE == Move::BY_PAIRS ? swap_in_pair(floats) : floats; }
};

template <Move MOVE>
DEVICE Loaded<MOVE> load_octet(const float* from) {
  if constexpr (MOVE == Move::BY_FLOATS) return {EACH(load(from + i))};
  return {join(load4(from + half_offset<MOVE>(0)), load4(from + half_offset<MOVE>(1)))};
}

// The two lanes of a pair must agree on `wanted`.
template <Move MOVE>
DEVICE void store_octet(const Octet& own, float* to, bool wanted) {
  const Octet x = MOVE == Move::BY_PAIRS ? swap_in_pair(own) : own;
  if (!wanted) return;
  *reinterpret_cast<float4*>(to + half_offset<MOVE>(0)) = make_float4(x.at[0], x.at[1], x.at[2], x.at[3]);
  *reinterpret_cast<float4*>(to + half_offset<MOVE>(1)) = make_float4(x.at[4], x.at[5], x.at[6], x.at[7]);
}

// f32 rows, `stride` apart. If `plane` is not zero, the value is the sum of SPLIT_PARTS of them, that far apart.
struct Floats {
  const float* first;
  u32 stride, plane;
  // Known when the kernel is compiled. A branch on `plane` would keep later loads waiting for these.
  bool may_have_planes = false;

  template <Move MOVE>
  METHOD Loaded<MOVE> read(u32 row, u32 column) const {
    const float* from = first + u64(row) * stride + column;
    Octet sum = load_octet<MOVE>(from).floats;
    if (may_have_planes) {
      Octet parts[SPLIT_PARTS];
      UNROLL for (int part = 1; part < SPLIT_PARTS; part++) parts[part] = load_octet<MOVE>(from + part * plane).floats;
      UNROLL for (int part = 1; part < SPLIT_PARTS; part++) sum = EACH(plane != 0 ? sum.at[i] + parts[part].at[i] : sum.at[i]);
    }
    return {sum};
  }

  METHOD float one(u32 row, u32 column) const {
    if (!may_have_planes) return load(first + u64(row) * stride + column);
    float parts[SPLIT_PARTS];
    UNROLL for (int part = 0; part < SPLIT_PARTS; part++) parts[part] = load(first + u64(row) * stride + column + part * plane);
    float sum = parts[0];
    UNROLL for (int part = 1; part < SPLIT_PARTS; part++) sum += parts[part];
    return plane != 0 ? sum : parts[0];
  }
};
