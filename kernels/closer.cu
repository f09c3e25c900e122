// Greedy k-means++'s search: every (row, proposal) pair that is closer than the row's nearest seed.
//
// A block takes 128 rows. Its engine screens them against the proposals as it would a tile, with
// the nearest seed in place of the row's own centroid. Octets measure what is left in float64.
#include "pairs.cuh"
#include "portable.cuh"
#if __CUDA_ARCH__ >= 800
#include "tensor.cuh"
#endif

constexpr int WORDS = MAX_PROPOSALS / 32;
static_assert(MAX_PROPOSALS <= SEGMENT, "the board lists them all at once");

// The rows are those from `offset` on, of all that `nearest` covers. `counts` gets each proposal's
// number of pairs. It starts at zero, as does the pairs' `listed`.
template <class Engine>
__global__ void __launch_bounds__(TILE, 2)
find_closer(OPERANDS_PARAMETERS, const double* proposals, int offset, const double* nearest,
            PAIRS_PARAMETERS, int* counts) {
  __shared__ Board board;
  __shared__ unsigned doubts[WORDS][TILE];  // a bit for each proposal that the screen leaves
  const Operands in = OPERANDS_ARGUMENTS;
  auto& stage = dynamic_shared<typename Engine::Stage>();
  list_centroids<Engine, false>(in, board, 0, k);
  for (int tile = blockIdx.x; tile <= (n - 1) / TILE; tile += gridDim.x) {
    const int t = thread_index(), mine = tile * TILE + min(t, n - 1 - tile * TILE);
    const float own = narrow(__dsqrt_rn(nearest[offset + mine]) * scale) * (1 + OUTWARD) + FLOOR;
    const Baseline start = Baseline::of<Engine, true>(in, mine, own);
    board.rows[t] = mine;
    board.starts[t] = Engine::row_norm(in.facts[mine]) - start.offset;
    for (int word = 0; word < WORDS; ++word) doubts[word][t] = start.reach < infinity() ? 0 : ~0u;
    __syncthreads();
    Engine::hold_rows(in, board, stage);
    Engine::sweep(in, board, stage, k, [&](const auto& scores, int first) {
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) {
        unsigned left = 0;
#pragma unroll
        for (int c = 0; c < Engine::COLUMNS; ++c) left |= scores[r][c] > 0 ? 0 : 1u << c;
        for (; left; left &= left - 1) {
          const int q = first + Engine::column(Engine::holder(), __ffs(left) - 1);
          atomicOr(&doubts[q / 32][Engine::row(r)], 1u << q % 32);
        }
      }
    });
    __syncthreads();

    for (int i = thread_index() / OCTET; i < min(TILE, n - tile * TILE); i += TILE / OCTET) {
      const int row = board.rows[i];
      const double least = nearest[offset + row];
      for (int word = 0; word < WORDS; ++word) {
        for (unsigned left = doubts[word][i]; left; left &= left - 1) {
          const int q = word * 32 + __ffs(left) - 1;
          if (q >= k) break;
          const double distance = octet_distance(in.rows, row, proposals + Offset(q) * d);
          if (octet_lane() != 0 || !(distance < least)) continue;
          const Counter at = atomicAdd(listed, Counter(1));
          if (at >= Counter(capacity)) continue;
          pairs[at] = {offset + row, q, distance};
          atomicAdd(&counts[q], 1);
        }
      }
    }
    __syncthreads();
  }
}
