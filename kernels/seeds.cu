// The draws and choices of seeding. Each gives the bytes that its twin on the CPU gives: see
// `draws.py` and `backends/cpu/greedy.py`.
//
// The steps that depend on one another take a single block, so that none waits for the host.
#include "pairs.cuh"

constexpr int THREADS = MAX_PROPOSALS;  // of the kernels that are one block

// As `Key.uniform`.
FK_DEVICE double uniform(Counter key, Counter position) {
  Counter word = position * 0x9E3779B97F4A7C15ull + key;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return __dmul_rn(__dadd_rn(__ull2double_rn((word ^ word >> 31) >> 12), 0.5), 0x1p-52);
}

// Before there is any seed, `nearest` is null.
FK_DEVICE double cost(const double* weights, const double* nearest, Offset row) {
  return nearest ? __dmul_rn(weights[row], nearest[row]) : weights[row];
}

// The values of those `ids` that lie among these rows, which start at `offset`. A warp takes one.
extern "C" __global__ void gather_values(ROWS_PARAMETERS, int offset, const int* ids, int count,
                                         double* out) {
  for (Offset i = grid_thread() / 32; i < count; i += grid_threads() / 32) {
    const int row = ids[i] - offset;
    if (row < 0 || row >= n) continue;
    for (int f = threadIdx.x % 32; f < d; f += 32) out[i * d + f] = ROWS_ARGUMENTS.value(row, f);
  }
}

// Gives each row to the seed that `labels` names, or to seed 0 without labels, if that is `first`
// or closer. The seeds are the rows `ids`. `owners` may be null. An octet takes a row.
extern "C" __global__ void take_closer(ROWS_PARAMETERS, const double* seeds, const int* labels,
                                       const int* ids, int first, double* nearest, int* owners) {
  for (Offset row = grid_thread() / OCTET; row < n; row += grid_threads() / OCTET) {
    const Offset label = labels ? labels[row] : 0;
    const double distance = octet_distance(ROWS_ARGUMENTS, row, seeds + label * d);
    if (octet_lane() != 0 || !(first || distance < nearest[row])) continue;
    nearest[row] = distance;
    if (owners) owners[row] = ids[label];
  }
}

// The first half of `Top`: lists the `count` rows of highest positive priority, and a few more. The
// bits of a priority order as it does, so their top three bytes are found in turn by counting.
extern "C" __global__ void __launch_bounds__(THREADS)
draw_top(int n, const double* weights, const double* nearest, unsigned long long key, int count,
         Counter* priorities, int* list, int* listed) {
  __shared__ int bins[256], wanted, found;
  __shared__ Counter prefix;
  const int t = threadIdx.x;
  if (t == 0) prefix = found = 0, wanted = count;
  for (Offset row = t; row < n; row += THREADS) {
    const double priority = __ddiv_rn(cost(weights, nearest, row), uniform(key, row));
    priorities[row] = __double_as_longlong(priority);
  }
  for (int shift = 56; shift >= 40; shift -= 8) {
    if (t < 256) bins[t] = 0;
    __syncthreads();
    for (Offset row = t; row < n; row += THREADS) {
      const Counter top = priorities[row] >> shift;
      if (top >> 8 == prefix) atomicAdd(&bins[top % 256], 1);
    }
    __syncthreads();
    if (t == 0) {
      int bin = 255;
      for (; bin > 0 && bins[bin] < wanted; --bin) wanted -= bins[bin];
      prefix = prefix << 8 | bin;
    }
    __syncthreads();
  }
  for (Offset row = t; row < n; row += THREADS) {
    if (priorities[row] && priorities[row] >> 40 >= prefix) list[atomicAdd(&found, 1)] = int(row);
  }
  __syncthreads();
  if (t == 0) *listed = found;
}

// The second half: `top` gets the best `count` of the list in order. A warp counts a row's betters.
extern "C" __global__ void rank_top(const Counter* priorities, const int* list, const int* listed,
                                    int count, int* top) {
  const int length = *listed;
  for (Offset i = grid_thread() / 32; i < length; i += grid_threads() / 32) {
    const int row = list[i];
    const Counter mine = priorities[row];
    int rank = 0;
#pragma unroll 4
    for (int j = threadIdx.x % 32; j < length; j += 32) {
      const Counter other = priorities[list[j]];
      rank += other > mine || (other == mine && list[j] < row);
    }
    for (int by = 1; by < 32; by *= 2) rank += __shfl_xor_sync(WARP, rank, by);
    if (threadIdx.x % 32 == 0 && rank < count) top[rank] = row;
  }
}

// Draws `count` rows in proportion to their costs, as `in_proportion`. The running total is rounded
// row by row, so one thread adds it up, in shared memory that the others fill and empty.
extern "C" __global__ void __launch_bounds__(THREADS)
propose(int n, const double* weights, const double* nearest, unsigned long long key, int count,
        double* running, int* proposed) {
  constexpr int RUN = 4 * THREADS, BATCH = 8;
  __shared__ double totals[RUN];
  const int t = threadIdx.x;
  double total = 0;
  for (Offset first = 0; first < n; first += RUN) {
    for (int i = t; i < RUN; i += THREADS) {
      totals[i] = first + i < n ? cost(weights, nearest, first + i) : 0;
    }
    __syncthreads();
    for (int i = 0; t == 0 && i < RUN && first + i < n; i += BATCH) {
#pragma unroll
      for (int b = i; b < i + BATCH; ++b) totals[b] = total = __dadd_rn(total, totals[b]);
    }
    __syncthreads();
    for (int i = t; i < RUN && first + i < n; i += THREADS) running[first + i] = totals[i];
  }
  __syncthreads();
  if (t >= count) return;
  const double mass = running[n - 1];
  const double below = mass > 0 ? __longlong_as_double(__double_as_longlong(mass) - 1) : 0;
  const double drawn = __dmul_rn(uniform(key, t), mass), target = drawn < below ? drawn : below;
  int low = 0, high = n - 1;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (running[middle] > target) high = middle; else low = middle + 1;
  }
  proposed[t] = low;
}

// Sorts the pairs by proposal. `places` has each one's first place in `order`, and gets its end.
extern "C" __global__ void group_pairs(PAIRS_PARAMETERS, int* places, int* order) {
  if (*listed > Counter(capacity)) return;
  for (Offset i = grid_thread(); i < Offset(*listed); i += grid_threads()) {
    order[atomicAdd(&places[pairs[i].proposal], 1)] = int(i);
  }
}

// Picks up to `wanted` seeds from the `count` proposals, and writes how many. It picks none if the
// pairs did not fit. Thread t speaks for proposal t, and all share each trial's pairs.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
choose(PAIRS_PARAMETERS, const int* ends, const int* order, const int* proposed, int count,
       unsigned long long key, int trials, const double* weights, const double* total,
       double* nearest, int* seeds, int wanted, Counter* picked) {
  __shared__ int starts[THREADS + 1];
  __shared__ bool accepted[THREADS];
  __shared__ Counter gains[THREADS];  // integers, so that the pairs' order does not matter
  const int t = threadIdx.x, mine = t < count ? proposed[t] : 0;
  const double mass = *total, cutoff = t ? __dmul_rn(nearest[mine], uniform(key, t)) : 0;
  if (*listed > Counter(capacity) || !(mass > 0)) return;
  if (t == 0) starts[0] = 0;
  if (t < count) starts[t + 1] = ends[t];

  int chosen = 0;
  for (int first = 0; chosen < wanted; ++chosen) {
    accepted[t] = nearest[mine] > cutoff;
    gains[t] = 0;
    __syncthreads();
    int end = first, tried = 0;
    for (; end < count && tried < trials; ++end) {
      if (!accepted[end]) continue;
      // Each trial starts at another warp, so that short lists are read side by side.
      const Offset start = Offset(starts[end]) + (t + 64 * tried++) % THREADS;
      if (start - t % 32 >= starts[end + 1]) continue;
      Counter gain = 0;
      for (Offset i = start; i < starts[end + 1]; i += THREADS) {
        const Pair pair = pairs[order[i]];
        const double nearer = __dsub_rn(nearest[pair.row], pair.distance);
        const double saved = __dmul_rn(nearer > 0 ? nearer : 0, weights[pair.row]);
        gain += Offset(__dmul_rn(__ddiv_rn(saved, mass), 0x1p60));
      }
      for (int by = 1; by < 32; by *= 2) gain += __shfl_xor_sync(WARP, gain, by);
      if (t % 32 == 0) atomicAdd(&gains[end], gain);
    }
    if (tried < trials && (chosen || !tried)) break;
    __syncthreads();
    int best = -1;
    for (; first < end; ++first) {
      if (accepted[first] && (best < 0 || gains[first] > gains[best])) best = first;
    }
    for (Offset i = Offset(starts[best]) + t; i < starts[best + 1]; i += THREADS) {
      const Pair pair = pairs[order[i]];
      if (pair.distance < nearest[pair.row]) nearest[pair.row] = pair.distance;
    }
    if (t == best) seeds[chosen] = mine;
    __syncthreads();
  }
  if (t == 0) *picked = chosen;
}
