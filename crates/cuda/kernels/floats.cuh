// Reading f32 activations, which a product may have left in parts.
#pragma once
#include "common.cuh"

// Eight neighbouring columns of one row.
struct Octet {
  float at[8];
};

#define EACH(expression) \
  [&] { Octet result; UNROLL for (int i = 0; i < 8; i++) result.at[i] = (expression); return result; }()

DEVICE Octet join(float4 low, float4 high) { return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}; }

// f32 rows, `stride` apart. If `plane` is not zero, the value is the sum of SPLIT_PARTS of them, that far apart.
struct Floats {
  const float* first;
  u32 stride, plane;

  template <bool ALIGNED>
  METHOD static Octet octet(const float* from) {
    if constexpr (ALIGNED) return join(load4(from), load4(from + 4));
    return EACH(load(from + i));
  }

  template <bool ALIGNED>
  METHOD Octet read(u32 row, u32 column) const {
    const float* from = first + u64(row) * stride + column;
    Octet sum = octet<ALIGNED>(from);
    if (plane != 0) {
      Octet parts[SPLIT_PARTS];
      UNROLL for (int part = 1; part < SPLIT_PARTS; part++) parts[part] = octet<ALIGNED>(from + part * plane);
      UNROLL for (int part = 1; part < SPLIT_PARTS; part++) sum = EACH(sum.at[i] + parts[part].at[i]);
    }
    return sum;
  }

  METHOD float one(u32 row, u32 column) const {
    float parts[SPLIT_PARTS];
    UNROLL for (int part = 0; part < SPLIT_PARTS; part++) parts[part] = load(first + u64(row) * stride + column + part * plane);
    float sum = parts[0];
    UNROLL for (int part = 1; part < SPLIT_PARTS; part++) sum += parts[part];
    return plane != 0 ? sum : parts[0];
  }
};
