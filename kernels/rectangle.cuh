// What the rectangle kernel shares with its two engines: a block's view of the work.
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
