// Reads single rows of a matrix packed for products, so that a tied head is stored once.
#pragma once
#include "weights.cuh"

struct Table {
  const u8* codes;
  const float2* finishes;
  u32 blocks;

  // Four threads share a block of a row. Thread t has columns 8 i + 2 t and the next in `pairs[i]`.
  METHOD void read(u32 row, u32 block, float2 (&pairs)[8]) const {
    Block stored;
    stored.read(codes + (u64(row / 64) * blocks + block) * BLOCK_BYTES, row % 64 / 16 * 32 + row % 8 * 4 + threadIdx.x % 4);
    u32 a[4][4];
    stored.widen(a);
    const float scale = finishes[row].x;
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 pair = row & 8 ? a[i / 2][i % 2 * 2 + 1] : a[i / 2][i % 2 * 2];
      pairs[i] = make_float2(low_bf16(pair) * scale, high_bf16(pair) * scale);
    }
  }
};
