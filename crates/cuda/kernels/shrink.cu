// An adapter's first product, `down * x`. A task is up to eight rows of one adapter, and one member of a pack.
//
// Each warp sums one of SHRINK_PARTS runs of inputs, from zero, and the parts are added in order. The time is all
// latency, so a warp asks for PANELS_AT_ONCE panels together, and for its first weights before its inputs are there.
// A task's warps are spread over a CLUSTER of blocks, each small enough to share a processor with the product that it
// serves. The first cluster takes no task, so that nothing delays its announcement.
//
// Defined by the host: CLUSTER.
#include "adapter.cuh"

constexpr u32 PANEL_STEPS = PANEL_COLUMNS / 16, WARPS = SHRINK_PARTS / CLUSTER;
// As many as fit in 128 registers, which is what the launch bounds allow.
constexpr u32 PANELS_AT_ONCE = 4;
// Each block adds up the parts of this many lanes' sums.
constexpr u32 OWN_LANES = 32 / CLUSTER;

DEVICE uint4 load_operand(const uint4* from) {
  uint4 a;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w) : "l"(from));
  return a;
}

// Eight bf16 that an earlier kernel wrote.
DEVICE uint4 load_octet(const u8* from) {
  uint4 x;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from) : "memory");
  return x;
}

#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)

DEVICE void meet() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// Stores to the place in the shared memory of the cluster's `block` that `to` has in this one's.
DEVICE void send(float4* to, u32 block, float4 sums) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5}; }"
               ::"r"(u32(__cvta_generic_to_shared(to))), "r"(block), "f"(sums.x), "f"(sums.y), "f"(sums.z), "f"(sums.w)
               : "memory");
}
#else
#define CLUSTERED
DEVICE void meet() { __syncthreads(); }
DEVICE void send(float4* to, u32, float4 sums) { *to = sums; }
#endif

extern "C" __global__ void CLUSTERED __launch_bounds__(WARPS * 32, CLUSTER) shrink(STEP_PARAMETERS, SHRINK_PARAMETERS) {
  const Launch launch(trace);
  // Sums go to each half in turn, so that one barrier serves them.
  __shared__ float4 parts[2][SHRINK_PARTS][OWN_LANES];
  if (blockIdx.x < CLUSTER) {
    if (blockIdx.x == 0 && threadIdx.x == 0) launch.wait(), announce_input(step, first_change);
    return;
  }
  const List list = step->adapter_batches[picked];
  const u32 first_task = blockIdx.x / CLUSTER - 1, tasks = list.count * members;
  if (first_task >= tasks) return;
  // No block may be sent to before it has started.
  if constexpr (CLUSTER > 1) meet();

  const u32 lane = threadIdx.x % 32, block = blockIdx.x % CLUSTER, part = block * WARPS + threadIdx.x / 32;
  const u32 first_panel = part * panels / SHRINK_PARTS, end_panel = (part + 1) * panels / SHRINK_PARTS;
  // The sum that this thread finishes, if any, is number `threadIdx.x % 4` of this lane's.
  const u32 holder = block * OWN_LANES + threadIdx.x / 4;
  u32 half = 0;
  bool has_waited = false;
  for (u32 task = first_task; task < tasks; task += gridDim.x / CLUSTER - 1) {
    const AdapterBatch& batch = step->at<AdapterBatch>(list.first)[task / members];
    const u32 member = task % members, row = batch.rows[lane / 4], finished_row = batch.rows[holder % 4 * 2 + lane % 2];
    const uint4* adapter = adapter_at(batch.adapter);
    const Change change = change_of(adapter, first_change + member);
    for (u32 at = 0; at < change.steps; at++, half ^= 1) {
      const uint4* down = adapter + change.down + at * panels * PANEL_STEPS * OPERAND_FRAGMENTS + lane;
      float4 sums = {};
      _Pragma("unroll 1") for (u32 panel = first_panel; panel < end_panel; panel += PANELS_AT_ONCE) {
        const u32 steps = (end_panel - panel) * PANEL_STEPS;
        uint4 a[PANELS_AT_ONCE * PANEL_STEPS];
        UNROLL for (u32 i = 0; i < PANELS_AT_ONCE * PANEL_STEPS; i++) {
          if (i < steps) a[i] = load_operand(down + (panel * PANEL_STEPS + i) * OPERAND_FRAGMENTS);
        }
        if (!has_waited) launch.wait(), has_waited = true;
        // Each two lanes share an octet of each of two steps. One loads each, so that a row's request is 64 bytes.
        uint4 x[PANELS_AT_ONCE * PANEL_STEPS / 2] = {};
        UNROLL for (u32 i = 0; i < PANELS_AT_ONCE * PANEL_STEPS; i += 2) {
          const u8* from = input + u64(panel + i / PANEL_STEPS) * panel_rows * PANEL_ROW_BYTES;
          if (i < steps && row != NONE) x[i / 2] = load_octet(from + swizzled(row, (i % PANEL_STEPS + lane % 2) * 16 + lane / 2 % 2 * 8));
        }
        UNROLL for (u32 i = 0; i < PANELS_AT_ONCE * PANEL_STEPS; i += 2) {
          if (i >= steps) break;
          const bool is_odd = lane % 2;
          const uint2 low = {x[i / 2].x, x[i / 2].y}, high = {x[i / 2].z, x[i / 2].w}, given = is_odd ? low : high;
          const uint2 taken = {__shfl_xor_sync(ALL_LANES, given.x, 1), __shfl_xor_sync(ALL_LANES, given.y, 1)};
          sums = adapter_step(adapter_step(sums, a[i], is_odd ? taken : low), a[i + 1], is_odd ? high : taken);
        }
      }
      // The last part is never empty, so past this barrier the kernels before have ended.
      send(&parts[half][part][lane % OWN_LANES], lane / OWN_LANES, sums);
      meet();
      if (threadIdx.x < 4 * OWN_LANES && finished_row != NONE) {
        float total = -0.0f;
        UNROLL for (u32 i = 0; i < SHRINK_PARTS; i++) total += reinterpret_cast<float*>(parts[half][i])[threadIdx.x] + 0.0f;
        const u32 column = shrunk_column(at, members, member) + holder / 4 + lane % 4 / 2 * 8;
        *reinterpret_cast<u16*>(shrunk + panel_offset(panel_rows, finished_row, column)) = pack_bf16(total, 0.0f);
      }
    }
  }
}
