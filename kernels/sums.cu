// The fixed-point sums: moving rows between them, and turning them into centroids.
//
// Integer atomics give the same digits in any order. `fixed.py` defines the format.
#include "rows.cuh"

constexpr int THREADS = 256;
constexpr int BATCH = 4;  // values that a lane loads before it adds any, so that the loads overlap

// The kernel parameters that make the FixedPoint of the values and that of the mass.
#define FORMATS_PARAMETERS                                                                \
  int value_limbs, double value_radix, double value_unit, int mass_limbs, double mass_radix, \
  double mass_unit

struct FixedPoint {
  int limbs;
  double radix;  // 2^bits to encode, 2^-bits to decode
  double unit;   // 2^-exponent to encode, 2^exponent to decode

  // Calls `use(limb, digit)` for each of a value's digits that is not zero.
  template <class Use> FK_DEVICE void encode(double value, Use use) const {
    double rest = __dmul_rn(value, unit);
#pragma unroll 1
    for (int limb = 0; limb < limbs && rest != 0; ++limb) {
      const double digit = rint(rest);
      rest = __dmul_rn(__dsub_rn(rest, digit), radix);
      if (digit != 0) use(limb, Counter(__double2ll_rn(digit)));
    }
  }

  // Moves a value's digits, `stride` apart, into one sum and out of another unless that is null.
  FK_DEVICE void move(double value, Counter* into, Counter* from, int stride) const {
    encode(value, [&](int limb, Counter digit) {
      atomicAdd(into + Offset(limb) * stride, digit);
      if (from) atomicAdd(from + Offset(limb) * stride, 0 - digit);
    });
  }

  FK_DEVICE double decode(const long long* digits, int stride) const {
    double value = 0;
    for (int limb = limbs - 1; limb >= 0; --limb) {
      value = __dadd_rn(__ll2double_rn(digits[Offset(limb) * stride]), __dmul_rn(value, radix));
    }
    return __dmul_rn(value, unit);
  }
};

// Turns `choices` into labels, and moves the rows that changed between the sums, if any.
//
// A block takes 256 rows. Two octets settle each row with two candidates in float64; then groups of
// lanes, as wide as a row up to a warp, take the moved rows. When all the digits fit in shared
// memory the host asks for that much (`local` of them), and the block adds them up there first:
// so few addresses would otherwise queue every atomic of the first pass.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
commit(ROWS_PARAMETERS, const double* weights, const double* centroids, const int2* choices,
       int fresh, int* labels, Counter* tally, Counter* digits, FORMATS_PARAMETERS, int local) {
  extern __shared__ Counter local_digits[];
  __shared__ int chosen[THREADS], before[THREADS], listed[THREADS], pairs, moves;
  const Rows rows = ROWS_ARGUMENTS;
  const FixedPoint value_format{value_limbs, value_radix, value_unit};
  const FixedPoint mass_format{mass_limbs, mass_radix, mass_unit};
  const Offset width = Offset(value_limbs) * d + mass_limbs;
  const int t = threadIdx.x, group = d <= 4 ? 4 : d <= 8 ? 8 : d <= 16 ? 16 : 32;
  Counter* const sums = local ? local_digits : digits;
  for (int i = t; i < local; i += THREADS) local_digits[i] = 0;

  Counter moved = 0;
  for (Offset first = Offset(blockIdx.x) * THREADS; first < n; first += grid_threads()) {
    if (t == 0) pairs = moves = 0;
    __syncthreads();
    const bool real = first + t < n;
    if (real) {
      const int2 choice = choices[first + t];
      chosen[t] = choice.x;
      before[t] = fresh ? -1 : labels[first + t];
      if (choice.y >= 0) listed[atomicAdd(&pairs, 1)] = t;
    }
    __syncthreads();
    for (int i = t / (2 * OCTET); i < pairs; i += THREADS / (2 * OCTET)) {
      const Offset row = first + listed[i];
      const int2 choice = choices[row];
      const int low = min(choice.x, choice.y), high = max(choice.x, choice.y);
      const Offset j = t & OCTET ? high : low;
      const double mine = octet_distance(rows, row, centroids + j * d);
      const double other = __shfl_xor_sync(0xffffu << (t & 16), mine, OCTET);
      if (t % (2 * OCTET) == 0) chosen[listed[i]] = other < mine ? high : low;
    }
    __syncthreads();
    if (real && chosen[t] != before[t]) {
      labels[first + t] = chosen[t];
      listed[atomicAdd(&moves, 1)] = t;
    }
    __syncthreads();
    moved += moves;
    for (int i = t / group; digits && i < moves; i += THREADS / group) {
      const int place = listed[i];
      const Offset row = first + place;
      const double weight = weights ? weights[row] : 1;
      Counter* const into = sums + chosen[place] * width;
      Counter* const from = before[place] < 0 ? nullptr : sums + before[place] * width;
      const auto move = [&](const FixedPoint& format, double value, Offset at, int stride) {
        format.move(value, into + at, from ? from + at : nullptr, stride);
      };
      if (t % group == 0) move(mass_format, weight, width - mass_limbs, 1);
      for (int f = t % group; f < d; f += BATCH * group) {
        double stored[BATCH];
        rows.typed([&](auto* all) {
#pragma unroll
          for (int b = 0; b < BATCH; ++b) {
            stored[b] = as_double(all[row * d + min(f + b * group, d - 1)]);
          }
        });
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          if (f + b * group >= d) break;
          move(value_format, __dmul_rn(weight, rows.normalised(stored[b], row)), f + b * group, d);
        }
      }
    }
    __syncthreads();
  }
  for (int i = t; i < local; i += THREADS) {
    if (local_digits[i]) atomicAdd(&digits[i], local_digits[i]);
  }
  if (t == 0 && tally && moved) atomicAdd(&tally[MOVED], moved);
}

// Adds every row to the sums, in an `order` by label. A thread takes one column, or the mass, of a
// run of rows. It adds up the two top limbs in registers, and so takes few atomics.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
add_sorted(ROWS_PARAMETERS, const double* weights, const int* labels, const int* order,
           Counter* digits, FORMATS_PARAMETERS) {
  constexpr int RUN = 64;
  const Rows rows = ROWS_ARGUMENTS;
  const Offset width = Offset(value_limbs) * d + mass_limbs;
  for (Offset i = grid_thread(); i / (d + 1) * RUN < n; i += grid_threads()) {
    const Offset first = i / (d + 1) * RUN, end = min(first + RUN, Offset(n));
    const int f = i % (d + 1), stride = f < d ? d : 1;
    const FixedPoint format = f < d ? FixedPoint{value_limbs, value_radix, value_unit}
                                    : FixedPoint{mass_limbs, mass_radix, mass_unit};
    Counter* const column = digits + (f < d ? f : width - mass_limbs);
    Counter high = 0, low = 0;
    int label = 0;
    const auto add = [&](int limb, Counter digit) {
      if (digit) atomicAdd(column + label * width + Offset(limb) * stride, digit);
    };
    for (Offset place = first; place < end; place += BATCH) {
      int ids[BATCH], theirs[BATCH];
      double stored[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) theirs[b] = labels[ids[b] = order[min(place + b, end - 1)]];
      rows.typed([&](auto* all) {
#pragma unroll
        for (int b = 0; b < BATCH; ++b) stored[b] = as_double(all[Offset(ids[b]) * d + f % d]);
      });
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (place + b >= end) break;
        if (theirs[b] != label) add(0, high), add(1, low), high = low = 0, label = theirs[b];
        const double weight = weights ? weights[ids[b]] : 1;
        const double value = f < d ? __dmul_rn(weight, rows.normalised(stored[b], ids[b])) : weight;
        format.encode(value, [&](int limb, Counter digit) {
          high += limb == 0 ? digit : 0, low += limb == 1 ? digit : 0;
          if (limb > 1) add(limb, digit);
        });
      }
    }
    add(0, high), add(1, low);
  }
}

// Adds the matrix's rows to `totals`. A thread takes a run of one column.
extern "C" __global__ void add_columns(const Counter* digits, int k, int width, Counter* totals) {
  constexpr int RUN = 64;
  for (Offset i = grid_thread(); i / width * RUN < k; i += grid_threads()) {
    const Offset first = i / width * RUN, end = min(first + RUN, Offset(k)), column = i % width;
    Counter total = 0;
    for (Offset j = first; j < end; ++j) total += digits[j * width + column];
    atomicAdd(&totals[column], total);
  }
}

enum Summary { MASS, SHIFT, TO_OLD, TO_PIVOT, SUMMARY_COLUMNS };  // as contract.Summary

// The next centroids. A warp takes a cluster and writes its mean to `next`, where three of its
// octets measure it side by side before it is normalised and rounded in place. `held` may be null.
extern "C" __global__ void update(const long long* digits, FORMATS_PARAMETERS, int k, int d,
                                  const double* old, const bool* held, const double* pivot,
                                  int single, int cosine, double* next, double* summary) {
  const FixedPoint value_format{value_limbs, value_radix, value_unit};
  const FixedPoint mass_format{mass_limbs, mass_radix, mass_unit};
  const Offset width = Offset(value_limbs) * d + mass_limbs;
  const int lane = threadIdx.x % 32, octet = lane / OCTET;
  for (Offset j = grid_thread() / 32; j < k; j += grid_threads() / 32) {
    const long long* sums = digits + j * width;
    const double* before = old + j * d;
    double* const centroid = next + j * d;
    double* const line = summary + j * SUMMARY_COLUMNS;
    const double mass = mass_format.decode(sums + width - mass_limbs, 1);
    if (!(mass > 0)) {
      for (int f = lane; f < d; f += 32) centroid[f] = before[f];
      if (lane < SUMMARY_COLUMNS) line[lane] = 0;
      continue;
    }
    for (int f = lane; f < d; f += 32) {
      centroid[f] = __ddiv_rn(value_format.decode(sums + f, d), mass);
    }
    __syncwarp();
    const double* other = octet == TO_OLD ? before : octet == TO_PIVOT ? pivot : nullptr;
    const double measured = octet_distance(
        d, [&](int f) { return other ? __dsub_rn(centroid[f], other[f]) : centroid[f]; });
    const double length = __dsqrt_rn(__shfl_sync(WARP, measured, 0));
    const bool stays = (held && held[j]) || (cosine && length == 0);
    __syncwarp();
    for (int f = lane; f < d; f += 32) {
      double value = cosine ? __ddiv_rn(centroid[f], length) : centroid[f];
      if (single) value = widen(narrow(value));
      centroid[f] = stays ? before[f] : value;
    }
    __syncwarp();
    const double shift = octet_distance(centroid, before, d);
    if (octet_lane() == 0) line[octet] = octet == MASS ? mass : octet == SHIFT ? shift : measured;
  }
}
