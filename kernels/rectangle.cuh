// What the screening kernels share with their two engines: a block's view of the work.
#pragma once
#include "screen.cuh"

constexpr int TILE = 128;       // rows that a block evaluates together, and its threads
constexpr int SEGMENT = 1024;   // centroids listed at a time
constexpr int THREAD_ROWS = 8;  // rows that a thread scores
constexpr int HOLDERS = 8;      // threads that score one row, each against different centroids

// The rows and centroids in hand. A score starts at `starts[row] + norms[position]`.
struct Board {
  int rows[TILE];        // padding repeats a real row
  float starts[TILE];    // FAR for padding
  int picks[SEGMENT];    // 0 for padding, up to the end of the last panel
  float norms[SEGMENT];  // FAR for padding
};

constexpr float MAX_REACH = 1e14f;  // its square is small beside FAR

// What is subtracted from a row's scores, and their error once it is added back.
struct Baseline {
  float offset, reach;
  Error error;

  // Against all centroids the offset only keeps the scores positive. In a tile it is the score
  // beyond which a centroid is certainly farther than `own`.
  template <class Engine, bool TILES>
  static FK_DEVICE Baseline of(const Operands& in, int row, float own) {
    Error error = Engine::error(in, in.facts[row]);
    const float rounding = Engine::accumulation(in) + PACKING + OUTWARD;
    const float reach = TILES ? (own + error.residual) / (1 - error.relative) : 0;
    const float offset = TILES ? (reach * reach + error.square) / (1 - rounding) * (1 + OUTWARD)
                               : -2 * error.square;
    if (!(reach < MAX_REACH)) return {-FAR, infinity(), {0, 0, infinity()}};
    error.square += rounding * fabsf(offset);
    return {offset, reach, error};
  }
};

// Completes the board for `count` centroids: those already listed, or those from `first` on.
template <class Engine, bool TILES>
FK_DEVICE void list_centroids(const Operands& in, Board& board, int first, int count) {
  const int padded = (count + Engine::PANEL - 1) / Engine::PANEL * Engine::PANEL;
  for (int i = thread_index(); i < padded; i += TILE) {
    const int j = i >= count ? 0 : TILES ? board.picks[i] : first + i;
    board.picks[i] = j;
    board.norms[i] = i >= count ? FAR : Engine::centroid_norm(in, j);
  }
}

// An engine's Stage is the block's dynamic shared memory. Its `rows` come last.
template <class Stage> FK_DEVICE Stage& dynamic_shared() {
  extern __shared__ uint4 dynamic[];
  return *reinterpret_cast<Stage*>(dynamic);
}

template <class Engine>
FK_DEVICE void start_scores(float (&scores)[THREAD_ROWS][Engine::COLUMNS], const Board& board,
                            int first) {
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r) {
#pragma unroll
    for (int c = 0; c < Engine::COLUMNS; ++c) {
      const int position = first + Engine::column(Engine::holder(), c);
      scores[r][c] = board.starts[Engine::row(r)] + board.norms[position];
    }
  }
}
