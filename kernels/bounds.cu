// What precedes the rectangle once the centroids have moved: which rows to evaluate, or which tiles
// first. These kernels do little arithmetic, so they run apart, with more threads in flight.
#include "hamerly.cuh"
#include "margins.cuh"

constexpr int THREADS = 256;
constexpr int SAMPLES = 16;  // of a tile's margins, for each lane

// An upper bound on a distance, from the narrowest copy of the row. An octet calls it together.
FK_DEVICE float distance_at_most(const Operands& in, Offset row, Offset label) {
  const RowFacts facts = in.facts[row];
  const int d = in.rows.d;
  float sum = 0;
  if (in.row_halves) {
    const int vectors = half_vectors(d);
#pragma unroll 2
    for (int v = octet_lane(); v < vectors; v += OCTET) {
      sum = add_squares(sum, in.row_halves[row * vectors + v], in.halves[label * vectors + v]);
    }
    return in.half_error(facts, 0, in.summation()).upper(octet_sum(sum));
  }
  in.rows.typed([&](auto* all) {
    for (int f = octet_lane(); f < d; f += OCTET) {
      const float value = in.space.single(in.rows, all, row, f, facts.gain);
      const float difference = value - in.singles[label * d + f];
      sum += difference * difference;
    }
  });
  return in.single_error(facts, 0, in.summation()).upper(octet_sum(sum));
}

// Hamerly's test. A thread ages one row's bounds; the block's octets then tighten the rows that
// fail, and those that still fail join `active`. The others keep their label in `choices`.
extern "C" __global__ void __launch_bounds__(THREADS)
age_points(OPERANDS_PARAMETERS, const float* drifts, const int* labels, float* upper, float* lower,
           int2* choices, int* active, int* active_count) {
  __shared__ int failing[THREADS], failures;
  __shared__ float tightened[THREADS];
  const Operands in = OPERANDS_ARGUMENTS;
  for (Offset first = Offset(blockIdx.x) * THREADS; first < n; first += grid_threads()) {
    if (threadIdx.x == 0) failures = 0;
    __syncthreads();
    const Offset row = first + threadIdx.x;
    float above = 0, below = 0;
    int place = -1;
    if (row < n) {
      const Aged aged = Aged::of(upper[row], lower[row], drifts[labels[row]], table->drift);
      above = aged.above, below = aged.below;
      if (!(above < below) && below > 0) failing[place = atomicAdd(&failures, 1)] = int(row);
    }
    __syncthreads();
    for (int i = threadIdx.x / OCTET; i < failures; i += THREADS / OCTET) {
      const float own = distance_at_most(in, failing[i], labels[failing[i]]);
      if (octet_lane() == 0) tightened[i] = own;
    }
    __syncthreads();
    if (row >= n) continue;
    if (place >= 0) above = tightened[place];
    if (above < below) {
      upper[row] = above;
      lower[row] = below;
      choices[row] = make_int2(labels[row], -1);
    } else {
      active[atomicAdd(active_count, 1)] = int(row);
    }
  }
}

// Fills the Schedule, whose `sizes` start at zero. A warp estimates a tile's candidates from a
// sample of its margins. No row is read, so their growth is guessed from their centroids' drifts.
extern "C" __global__ void weigh_tiles(int n, int k, const float* drifts, const int* labels,
                                       int size, const int* order, const unsigned short* margins,
                                       int* lines, int* sizes) {
  const Schedule schedule{lines, sizes, (n - 1) / size + 1};
  const int lane = threadIdx.x % 32, step = (k - 1) / (32 * SAMPLES) + 1;
  for (Offset tile = grid_thread() / 32; tile < schedule.tiles; tile += grid_threads() / 32) {
    const Offset place = min(tile * size + lane * (size / 32), Offset(n - 1));
    float growth = 0.5f * drifts[labels[order[place]]];
    for (int by = 1; by < 32; by *= 2) growth = fmaxf(growth, __shfl_xor_sync(WARP, growth, by));
    int candidates = 0;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      const int j = i * step * 32 + lane;
      const unsigned margin = j < k ? margins[tile * k + j] : 0;
      const float left = aged_margin(margin, j < k ? drifts[j] : 0, growth);
      candidates += j < k && left == 0 ? step : 0;
    }
    for (int by = 1; by < 32; by *= 2) candidates += __shfl_xor_sync(WARP, candidates, by);
    if (lane == 0) schedule.add(int(tile), candidates, k);
  }
}
