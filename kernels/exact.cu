// Float64 distances between every row and every centroid of a tile, in the contract's order.
//
// This is where rows go that neither screen can decide, so it is tiled like they are. A block
// stages 32 rows and 32 centroids. A thread takes 2 x 2 pairs and keeps all eight lanes of each
// sum, so nothing is exchanged until the end.
#include "split.cuh"

constexpr int SIDE = 32, DEPTH = 32, SPAN = SIDE / 2, THREADS = SPAN * SPAN;
static_assert(DEPTH % OCTET == 0 && THREADS % DEPTH == 0, "a stage holds whole turns of the lanes");

FK_DEVICE int my_row(int r) { return threadIdx.x / SPAN + r * SPAN; }
FK_DEVICE int my_column(int c) { return threadIdx.x % SPAN + c * SPAN; }

// The thread's distances among the rows `list[first_row:]` and the centroids from `first`.
// Beyond `total` rows or `k` centroids they mean nothing.
FK_DEVICE void tile_distances(double (&out)[2][2], const Rows& rows, const int* list,
                              Offset first_row, int total, const double* centroids, Offset first,
                              int k) {
  __shared__ double x[SIDE][DEPTH + 1], y[SIDE][DEPTH + 1];
  double lanes[2][2][OCTET] = {};
  for (int from = 0; from < rows.d; from += DEPTH) {
    const int f = threadIdx.x % DEPTH;
#pragma unroll 1
    for (int i = threadIdx.x / DEPTH; i < SIDE; i += THREADS / DEPTH) {
      const bool inside = from + f < rows.d;  // padding adds zero, which changes no sum
      const Offset place = first_row + i;
      x[i][f] = inside && place < total ? rows.value(list ? list[place] : place, from + f) : 0;
      y[i][f] = inside && first + i < k ? centroids[(first + i) * rows.d + from + f] : 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < min(DEPTH, rows.d - from); turn += OCTET) {
#pragma unroll
      for (int i = 0; i < 4 * OCTET; ++i) {
        const int l = i / 4, r = i / 2 % 2, c = i % 2;
        const double difference = __dsub_rn(x[my_row(r)][turn + l], y[my_column(c)][turn + l]);
        lanes[r][c][l] = add_square(lanes[r][c][l], difference);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const double(&l)[OCTET] = lanes[i / 2][i % 2];
    out[i / 2][i % 2] = ((l[0] + l[1]) + (l[2] + l[3])) + ((l[4] + l[5]) + (l[6] + l[7]));
  }
}

struct Closest {
  double distance;
  int index;

  FK_DEVICE void add(double other, int at) {
    if (other < distance || (other == distance && at < index)) distance = other, index = at;
  }
  FK_DEVICE void merge(const volatile Closest& other) { add(other.distance, other.index); }
};

// Labels the rows `list[: *list_count]`. `arrivals` starts at zero.
extern "C" __global__ void __launch_bounds__(THREADS)
nearest_exact(ROWS_PARAMETERS, GROUPS_PARAMETERS, const double* centroids, int k, const int* list,
              const int* list_count, int2* choices, int* arrivals, Closest* partial,
              Counter* tally) {
  __shared__ Closest closest[SIDE];
  __shared__ Range ranges[SIDE], turn;
  const int total = *list_count;
  const Split split = Split::of(total, SIDE, k, SIDE, true);
  const Closest none{widen(infinity()), NO_CENTROID};
  for (int item = blockIdx.x; item < split.items(); item += gridDim.x) {
    const Offset first_row = Offset(split.tile(item)) * SIDE;
    const int row = list[min(first_row + threadIdx.x % SIDE, Offset(total - 1))];
    const Range range = GROUPS_ARGUMENTS.range(row, k);
    if (threadIdx.x < SIDE) ranges[threadIdx.x] = range;
    Closest mine[2] = {none, none};
    for (bool begin = true; next_turn(turn, range, begin); begin = false) {
      const Range share = split.share(item, turn, SIDE);
      for (Offset first = share.first; first < share.end; first += SIDE) {
        double distances[2][2];
        tile_distances(distances, ROWS_ARGUMENTS, list, first_row, total, centroids, first, k);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Offset j = first + my_column(i % 2);
          const bool playing = ranges[my_row(i / 2)].first == turn.first;
          if (playing && j < share.end) mine[i / 2].add(distances[i / 2][i % 2], int(j));
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      for (int step = 1; step < SPAN; step *= 2) {
        const double distance = __shfl_xor_sync(WARP, mine[r].distance, step);
        mine[r].add(distance, __shfl_xor_sync(WARP, mine[r].index, step));
      }
      if (my_column(0) == 0) closest[my_row(r)] = mine[r];
    }
    __syncthreads();
    Closest found = closest[threadIdx.x % SIDE];
    if (!split.join<SIDE>(item, found, partial, arrivals)) continue;
    if (threadIdx.x < SIDE && first_row + threadIdx.x < total) {
      const bool valid = found.distance < none.distance;
      choices[row] = make_int2(valid ? found.index : range.first, -1);
      if (!valid) atomicAdd(&tally[INVALID], Counter(1));
    }
  }
}

// The (n, k) roots of the distances, as float32 if `single`.
extern "C" __global__ void __launch_bounds__(THREADS)
all_distances(ROWS_PARAMETERS, const double* centroids, int k, int single, void* out) {
  const Offset across = (k - 1) / SIDE + 1, down = (n - 1) / SIDE + 1;
  for (Offset tile = blockIdx.x; tile < across * down; tile += gridDim.x) {
    const Offset first_row = tile / across * SIDE, first = tile % across * SIDE;
    double distances[2][2];
    tile_distances(distances, ROWS_ARGUMENTS, nullptr, first_row, n, centroids, first, k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Offset row = first_row + my_row(i / 2), j = first + my_column(i % 2);
      if (row >= n || j >= k) continue;
      const double root = __dsqrt_rn(distances[i / 2][i % 2]);
      if (single) {
        static_cast<float*>(out)[row * k + j] = narrow(root);
      } else {
        static_cast<double*>(out)[row * k + j] = root;
      }
    }
  }
}
