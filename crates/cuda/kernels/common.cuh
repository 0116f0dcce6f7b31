// What every kernel shares: the step's description, dependent launch, and the layouts of activations.
// There are no toolkit headers, and implicit FMA contraction is off: every rounding is written out.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __uint_as_float(0x7f800000u)
#define NAN __uint_as_float(0x7fc00000u)

constexpr u32 ALL_LANES = 0xffffffffu;
// What one tensor-core step sums. Attention reads no further into a head's padding.
constexpr u32 STEP_COLUMNS = 16;

// The host writes these three from `src/kernel`, which also says what each constant, field and parameter means.
#include "constants.cuh"
#include "parameters.cuh"
#include "records.cuh"

// The step's words, which the host copies in before the first kernel starts.
struct Step : StepHeader {
  template <typename T>
  METHOD const T* at(u32 word) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const u32*>(this) + word);
  }
  METHOD const Row& row(u32 index) const { return at<Row>(rows.first)[index]; }
  METHOD const Segment& segment(u32 index) const { return at<Segment>(segments.first)[index]; }
  METHOD u32 count(bool picked) const { return picked ? picks.count : rows.count; }

  // Null unless the row is given.
  METHOD const float* given_floats(u32 index) const {
    const u32 word = given.count == 0 ? NONE : at<u32>(given.first)[index];
    return word == NONE ? nullptr : at<float>(word);
  }
};

// Every kernel starts with these. `trace` is null except when profiling.
#define STEP_PARAMETERS const Step* __restrict__ step, u64* trace

// Dependent launch. A kernel starts while earlier ones still run, and until `wait` returns it may touch only weights
// and the step. At least one block must wait, so that a kernel's end implies the end of all before it.
struct Launch {
  u64* trace;

  // A kernel that `holds` the next one back calls `release` itself.
  METHOD explicit Launch(u64* trace, bool holds = false) : trace(trace) {
    if (!holds) release();
    stamp(0);
  }
  METHOD ~Launch() { stamp(2); }

  METHOD static void release() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  }

  METHOD void wait() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    stamp(1);
  }

  METHOD void stamp(int event) const {
    if (trace && threadIdx.x == 0) {
      u64 now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      atomicMax(trace + event, now);
    }
  }
};

// Loads of what an earlier kernel wrote. They skip L1, which overlapping kernels may have filled with older bytes.
DEVICE float load(const float* from) {
  float value;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(from));
  return value;
}

DEVICE u32 load(const u32* from) { return __float_as_uint(load(reinterpret_cast<const float*>(from))); }

DEVICE u32 token_of_row(const Step* step, u32 row, const u32* previous_picks) {
  const int given = step->row(row).token;
  return given >= 0 ? given : load(previous_picks + ~given);
}

DEVICE float2 load2(const float* from) {
  float2 value;
  asm volatile("ld.global.cg.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "l"(from));
  return value;
}

DEVICE float4 load4(const float* from) {
  float4 v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(from));
  return v;
}

// Asks for bytes to be brought into L2. Both arguments are multiples of 16.
DEVICE void prefetch(const u8* from, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Two floats rounded to nearest even, the first in the low half.
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

// Everything that tensor cores read from shared memory is bf16 in panels of 64 columns, [panel][row][64], with each
// row's eight 16-byte chunks permuted by the row's low bits (the 128-byte swizzle). It has that layout in global
// memory too, so a run of rows that starts at a multiple of 8 moves with one flat copy.
DEVICE u32 swizzled(u32 row, u32 column) {
  return row * PANEL_ROW_BYTES + ((column % PANEL_COLUMNS * 2) ^ (row % 8 * 16));
}

DEVICE u64 panel_offset(u32 panel_rows, u32 row, u32 column) {
  return u64(column / PANEL_COLUMNS) * panel_rows * PANEL_ROW_BYTES + swizzled(row, column);
}

// The sum of `own` over the lanes before this one.
DEVICE u32 sum_before(u32 own) {
  u32 through = own;
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, through, distance);
    through += threadIdx.x % 32 >= distance ? earlier : 0;
  }
  return through - own;
}

// The sum over aligned runs of RUN lanes, by a fixed tree. Every lane gets the same bits.
template <int RUN>
DEVICE float lane_sum(float value) {
  UNROLL for (int distance = 1; distance < RUN; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

template <int RUN>
DEVICE float lane_max(float value) {
  UNROLL for (int distance = 1; distance < RUN; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}
