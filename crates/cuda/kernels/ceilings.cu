// Kernels that only read memory, or only multiply: the limits against which speed is reported.
#include "tensor.cuh"

extern "C" __global__ void __launch_bounds__(1024) read_memory(READ_MEMORY_PARAMETERS) {
  u32 seen = 0;
  const u64 stride = u64(gridDim.x) * blockDim.x;
  _Pragma("unroll 8") for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    const uint4 four = reinterpret_cast<const uint4*>(from)[i];
    seen ^= four.x ^ four.y ^ four.z ^ four.w;
  }
  if (seen == 0x12345678u) *sink = seen;
}

// Each warpgroup does `rounds` products of 64 x 128 x 64. Operands are noise, because zeros draw less power.
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP) only_multiply(ONLY_MULTIPLY_PARAMETERS) {
  __shared__ __align__(1024) u32 panel[128 * PANEL_ROW_BYTES / 4];
  const auto noise = [](u32 index) { return (index * 0x9e3779b1u & 0x807f807fu) | 0x3c003c00u; };
  for (u32 i = threadIdx.x; i < sizeof(panel) / 4; i += blockDim.x) panel[i] = noise(i);
#if HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
  u32 a[4][4];
  UNROLL for (int i = 0; i < 16; i++) a[i / 4][i % 4] = noise(16 * threadIdx.x + i);
  float sums[64] = {}, total = 0.0f;
  pin(a), pin(sums);
  for (u32 round = 0; round < rounds; round++) {
    begin_products();
    UNROLL for (int step = 0; step < 4; step++) multiply(sums, a[step], shared_address(panel), step, false);
    end_products();
    await_products<0>();
  }
  pin(sums);
  UNROLL for (int i = 0; i < 64; i++) total += sums[i];
  if (total == 0.12345f) *sink = total;
}
