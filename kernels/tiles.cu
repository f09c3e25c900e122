// Orders the rows by label, then by their distance to its centroid: a counting sort.
//
// Each cluster's range of distances is cut into `grades` equal bins. Rows within a bin stay in any
// order, which can change the work that tiles save and nothing else. A thread takes a row.
#include "rows.cuh"

constexpr int SCAN_THREADS = 256;

// The bits of a distance order as it does. Infinite ones go with the nearest.
FK_DEVICE unsigned distance_bits(float own) {
  return own > 0 && own < infinity() ? __float_as_uint(own) : 0;
}

// `ranges` starts at zero. It gets each cluster's largest distance, and its least complemented.
extern "C" __global__ void find_ranges(int n, const int* labels, const float* own, uint2* ranges) {
  for (Offset row = grid_thread(); row < n; row += grid_threads()) {
    const unsigned bits = distance_bits(own[row]);
    raise_bits(&ranges[labels[row]].x, bits);
    raise_bits(&ranges[labels[row]].y, ~bits);
  }
}

// Counts the rows in `bins`. If those hold each bin's first place, it also writes `order`.
// With one grade, `own` and `ranges` are not read.
extern "C" __global__ void fill_bins(int n, const int* labels, const float* own,
                                     const uint2* ranges, int grades, int* bins, int* order) {
  for (Offset row = grid_thread(); row < n; row += grid_threads()) {
    const int label = labels[row];
    int grade = 0;
    if (grades > 1) {
      const uint2 range = ranges[label];
      const float most = __uint_as_float(range.x), least = __uint_as_float(~range.y);
      const float share = (__uint_as_float(distance_bits(own[row])) - least) / (most - least);
      if (share > 0) grade = int(fminf(share * grades, grades - 1));
    }
    const int place = atomicAdd(&bins[label * grades + grade], 1);
    if (order) order[place] = int(row);
  }
}

// Replaces each count with the sum of those before it. One block; a thread takes a run of bins.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS) scan_bins(int count, int* bins) {
  __shared__ int totals[SCAN_THREADS];
  const Offset run = (count - 1) / SCAN_THREADS + 1;
  const Offset first = threadIdx.x * run, end = min(first + run, Offset(count));
  int total = 0;
  for (Offset i = first; i < end; ++i) total += bins[i];
  totals[threadIdx.x] = total;
  __syncthreads();
  int place = 0;
  for (int t = 0; t < int(threadIdx.x); ++t) place += totals[t];
  for (Offset i = first; i < end; ++i) {
    const int rows = bins[i];
    bins[i] = place;
    place += rows;
  }
}
