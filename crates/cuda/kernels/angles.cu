// The cosines and sines of a step's rotary angles, once for all layers: [row][cosine, sine][pair].
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(64) angles(STEP_PARAMETERS, ANGLES_PARAMETERS) {
  const Launch launch(trace);
  const u32 row = blockIdx.x;
  if (row >= step->rows.count) return;
  const float size = growth ? magnitude * growth[min(step->row(row).position / period, last_period)] : magnitude;
  const u32 position = max(step->row(row).position, lag) - lag;
  const u32 lags = step->places.count / step->rows.count;
  const u32* place = axes && lags > 0 ? step->at<u32>(step->places.first) + 3 * (row * lags + lag) : nullptr;
  launch.wait();
  for (u32 pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const double turns = double(float(place ? place[u32(axes[pair])] : position) * frequencies[pair]) * 0.15915494309189533577;
    // Taylor series at half the reduced angle, which is at most pi / 2, and then the doubling formulas.
    const double x = (turns - rint(turns)) * 3.14159265358979323846, x2 = x * x;
    double sine = 1.0, cosine = 1.0;
    UNROLL for (int n = 16; n > 0; n -= 2) {
      sine = fma(sine, x2 * (-1.0 / (n * (n + 1))), 1.0);
      cosine = fma(cosine, x2 * (-1.0 / (n * (n - 1))), 1.0);
    }
    sine *= x;
    output[2 * row * pairs + pair] = float(fma(-2.0 * sine, sine, 1.0)) * size;
    output[(2 * row + 1) * pairs + pair] = float(2.0 * sine * cosine) * size;
  }
}
