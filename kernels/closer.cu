// Searches for the centroids that are closer to a row than some distance: for greedy k-means++,
// than its nearest seed; for the m nearest, than the m-th so far.
//
// A block takes 128 rows. Its engine screens them as it would a tile, with that distance in place
// of `own`. An octet then takes a row, and measures what is left in float64.
#include "pairs.cuh"
#include "portable.cuh"
#if __CUDA_ARCH__ >= 800
#include "tensor.cuh"
#endif

// For each of the board's rows, a bit for each listed centroid that the screen could not rule out.
template <class Engine> struct Doubts {
  static constexpr int MOST = MAX_PROPOSALS, WORDS = MOST / 32;
  static_assert(MOST <= SEGMENT, "the board lists them all at once");
  unsigned words[WORDS][TILE];

  // Puts `count` rows on the board, from `first` on. The block calls it together, as the next.
  static FK_DEVICE void take_rows(const Operands& in, Board& board, int first, int count) {
    board.rows[thread_index()] = first + min(thread_index(), count - 1);
    __syncthreads();
    Engine::hold_rows(in, board, dynamic_shared<typename Engine::Stage>());
  }

  // `limit` is the squared distance for the thread's row.
  FK_DEVICE void screen(const Operands& in, Board& board, int count, double limit) {
    const int t = thread_index(), row = board.rows[t];
    const float own = narrow(__dsqrt_rn(limit) * in.space.scale) * (1 + OUTWARD) + FLOOR;
    const Baseline start = Baseline::of<Engine, true>(in, row, own);
    board.starts[t] = Engine::row_norm(in.facts[row]) - start.offset;
    for (int word = 0; word < WORDS; ++word) words[word][t] = start.reach < infinity() ? 0 : ~0u;
    if (!__syncthreads_or(start.reach < infinity())) return;
    auto& stage = dynamic_shared<typename Engine::Stage>();
    Engine::sweep(in, board, stage, count, [&](const auto& scores, int first) {
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) {
        unsigned left = 0;
#pragma unroll
        for (int c = 0; c < Engine::COLUMNS; ++c) left |= scores[r][c] > 0 ? 0 : 1u << c;
        for (; left; left &= left - 1) {
          const int q = first + Engine::column(Engine::holder(), __ffs(left) - 1);
          atomicOr(&words[q / 32][Engine::row(r)], 1u << q % 32);
        }
      }
    });
    __syncthreads();
  }

  // Calls `visit` with the position of each doubt of the board's row `i`, in order.
  template <class Visit> FK_DEVICE void each(int i, int count, Visit visit) const {
    for (int word = 0; word * 32 < count; ++word) {
      for (unsigned left = words[word][i]; left; left &= left - 1) {
        const int q = word * 32 + __ffs(left) - 1;
        if (q >= count) break;
        visit(q);
      }
    }
  }
};

// Lists every (row, proposal) pair that is closer than the row's `nearest`. The rows are those from
// `offset` on, of all that `nearest` covers. `counts` gets each proposal's number of pairs. It
// starts at zero, as does the pairs' `listed`.
template <class Engine>
__global__ void __launch_bounds__(TILE, 2)
find_closer(OPERANDS_PARAMETERS, const double* proposals, int offset, const double* nearest,
            PAIRS_PARAMETERS, int* counts) {
  __shared__ Board board;
  __shared__ Doubts<Engine> doubts;
  const Operands in = OPERANDS_ARGUMENTS;
  list_centroids<Engine, false>(in, board, 0, k);
  for (int tile = blockIdx.x; tile <= (n - 1) / TILE; tile += gridDim.x) {
    doubts.take_rows(in, board, tile * TILE, n - tile * TILE);
    doubts.screen(in, board, k, nearest[offset + board.rows[thread_index()]]);
    for (int i = thread_index() / OCTET; i < min(TILE, n - tile * TILE); i += TILE / OCTET) {
      const int row = board.rows[i];
      const double least = nearest[offset + row];
      doubts.each(i, k, [&](int q) {
        const double distance = octet_distance(in.rows, row, proposals + Offset(q) * d);
        if (octet_lane() != 0 || !(distance < least)) return;
        const Counter at = atomicAdd(listed, Counter(1));
        if (at >= Counter(capacity)) return;
        pairs[at] = {offset + row, q, distance};
        atomicAdd(&counts[q], 1);
      });
    }
    Engine::drop_rows();
    __syncthreads();
  }
}

// The `m` nearest centroids and their distances, in order, for `rows` rows from `offset` on.
//
// The first m centroids fill the lists. Each run after them is as long as all before it, so it
// leaves about m to measure, unless the centroids come in an order that favours the later ones.
template <class Engine>
__global__ void __launch_bounds__(TILE, 2)
neighbours(OPERANDS_PARAMETERS, const double* centroids, int offset, int rows, int m, int* labels,
           double* out) {
  __shared__ Board board;
  __shared__ Doubts<Engine> doubts;
  const Operands in = OPERANDS_ARGUMENTS;
  const double none = widen(infinity());
  const auto list_of = [&](int i) { return Offset(board.rows[i] - offset) * m; };
  for (int tile = blockIdx.x; tile <= (rows - 1) / TILE; tile += gridDim.x) {
    doubts.take_rows(in, board, offset + tile * TILE, rows - tile * TILE);
    for (int first = 0, count; first < k; first += count) {
      count = min(min(first < m ? m - first : first, k - first), int(doubts.MOST));
      list_centroids<Engine, false>(in, board, first, count);
      doubts.screen(in, board, count, first < m ? none : out[list_of(thread_index()) + m - 1]);
      for (int i = thread_index() / OCTET; i < min(TILE, rows - tile * TILE); i += TILE / OCTET) {
        const Offset start = list_of(i);
        doubts.each(i, count, [&](int q) {
          const int j = first + q;
          const double measured = octet_distance(in.rows, board.rows[i], centroids + Offset(j) * d);
          const double distance = fmin(measured, none);  // no NaN
          Offset at = start + min(j, m - 1);
          if (octet_lane() != 0 || (j >= m && !(distance < out[at]))) return;
          for (; at > start && distance < out[at - 1]; --at) {
            out[at] = out[at - 1], labels[at] = labels[at - 1];
          }
          out[at] = distance, labels[at] = j;
        });
      }
      __syncthreads();
    }
    Engine::drop_rows();
    __syncthreads();
  }
}
