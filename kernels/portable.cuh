// The portable engine: float32 sums of squared differences, for any card and any d.
//
// Differences cost two instructions a feature where a product costs one, but their error is
// relative to the distance and not to the norms, so this engine decides what halves cannot.
// A thread scores 8 rows against 8 centroids of a panel of 64, from four 16-byte shared loads a
// feature. Rows are converted from their stored dtype as they are staged, so it needs no copy.
#pragma once
#include "rectangle.cuh"

struct Portable {
  static constexpr int PANEL = 64, COLUMNS = 8, HOLDER_LANES = 8;
  static constexpr int PAD = 4;                // an octet's eight features go to different banks
  static constexpr int SWEEP = TILE / OCTET;   // points that the block stages at once

  struct alignas(16) Stage {
    float centroids[SLAB][PANEL + PAD], room_for_keys[1024], rows[SLAB][TILE + PAD];
  };

  static FK_DEVICE int row(int r) { return threadIdx.x / HOLDERS * THREAD_ROWS + r; }
  static FK_DEVICE int holder() { return threadIdx.x % HOLDERS; }
  static FK_DEVICE int column(int holder, int c) { return c / 4 * 32 + holder * 4 + c % 4; }

  static FK_DEVICE float row_norm(const RowFacts&) { return 0; }
  static FK_DEVICE float centroid_norm(const Operands&, int) { return 0; }

  static FK_DEVICE float accumulation(const Operands& in) { return in.summation(); }
  static FK_DEVICE Error error(const Operands& in, const RowFacts& row) {
    return in.single_error(row, 0, accumulation(in) + PACKING);
  }

  static FK_DEVICE void stage_rows(const Operands& in, const Board& board, Stage& stage, int from,
                                   int width) {
    in.rows.typed([&](auto* all) {
#pragma unroll 1
      for (int f = octet_lane(); f < width; f += OCTET) {
#pragma unroll 4
        for (int i = 0; i < TILE / SWEEP; ++i) {
          const int place = threadIdx.x / OCTET + i * SWEEP, row = board.rows[place];
          stage.rows[f][place] = in.space.single(in.rows, all, row, from + f, in.facts[row].gain);
        }
      }
    });
  }

  // Loads the board's rows, if the stage can hold them whole.
  static FK_DEVICE void hold_rows(const Operands& in, const Board& board, Stage& stage) {
    if (in.rows.d <= SLAB) stage_rows(in, board, stage, 0, in.rows.d);
  }

  static FK_DEVICE void drop_rows() {}

  // An upper bound on the distance from the thread's row to centroid `label`. The block calls it
  // together.
  static FK_DEVICE float distance_at_most(const Operands& in, Board& board, Stage& stage,
                                          int label) {
    const int d = in.rows.d, t = thread_index();
    const RowFacts facts = in.facts[board.rows[t]];
    float sum = 0;
    for (int from = 0; from < d; from += SLAB) {
      const int width = min(SLAB, d - from);
      if (d > SLAB) stage_rows(in, board, stage, from, width);
      __syncthreads();
#pragma unroll 4
      for (int f = 0; f < width; ++f) {
        const float difference = stage.rows[f][t] - in.singles[Offset(label) * d + from + f];
        sum += difference * difference;
      }
      __syncthreads();
    }
    return in.single_error(facts, 0, in.summation()).upper(sum);
  }

  static FK_DEVICE void stage_centroids(const Operands& in, const int* picks, Stage& stage,
                                        int from, int width) {
    for (int f = octet_lane(); f < width; f += OCTET) {
#pragma unroll
      for (int i = 0; i < PANEL / SWEEP; ++i) {
        const int place = threadIdx.x / OCTET + i * SWEEP;
        stage.centroids[f][place] = in.singles[Offset(picks[place]) * in.rows.d + from + f];
      }
    }
  }

  static FK_DEVICE void read_four(float* into, const float* from) {
    const float4 four = *reinterpret_cast<const float4*>(from);
    into[0] = four.x, into[1] = four.y, into[2] = four.z, into[3] = four.w;
  }

  // Calls `rank(scores, first)` for the panel at each position `first` below `count`.
  template <class Rank>
  static FK_DEVICE void sweep(const Operands& in, const Board& board, Stage& stage, int count,
                              Rank rank) {
    const int d = in.rows.d;
    for (int first = 0; first < count; first += PANEL) {
      float scores[THREAD_ROWS][COLUMNS];
      start_scores<Portable>(scores, board, first);
      for (int from = 0; from < d; from += SLAB) {
        const int width = min(SLAB, d - from);
        if (d > SLAB) stage_rows(in, board, stage, from, width);
        stage_centroids(in, board.picks + first, stage, from, width);
        __syncthreads();
#pragma unroll 2
        for (int f = 0; f < width; ++f) {
          float x[THREAD_ROWS], y[COLUMNS];
#pragma unroll
          for (int i = 0; i < 8; i += 4) {
            read_four(x + i, &stage.rows[f][row(i)]);
            read_four(y + i, &stage.centroids[f][column(holder(), i)]);
          }
#pragma unroll
          for (int r = 0; r < THREAD_ROWS; ++r) {
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) {
              scores[r][c] = __fmaf_rn(x[r] - y[c], x[r] - y[c], scores[r][c]);
            }
          }
        }
        __syncthreads();
      }
      rank(scores, first);
    }
  }
};
