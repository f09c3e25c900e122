// The tensor-core engine: |x|^2 + |c|^2 - 2 x.c on halves, for sm_80 and later.
//
// Four warps, two by two, cover 128 rows and a panel of 128 centroids. A warp's 64 x 64 tile needs
// one ldmatrix for four mma. Gathered slabs of 32 features arrive by cp.async in a ring of four
// stages that runs on across panels, so the next panel loads while this one is ranked. Up to 128
// features the stage holds the rows whole, and they are loaded once however often they are swept.
#pragma once
#include "rectangle.cuh"

struct Tensor {
  static constexpr int PANEL = 128, COLUMNS = 16, HOLDER_LANES = 4, STAGES = 4;
  static constexpr int VECTORS = SLAB / 8;        // of 16 bytes, in one point's slab
  static constexpr int SWEEP = TILE / VECTORS;    // points that the block copies at once
  static constexpr int COPIES = TILE / SWEEP;
  static_assert(PANEL == TILE && VECTORS == 4, "rows and centroids share one swizzled layout");
  static_assert(SWEEP % 8 == 0, "a thread's copies all have the same swizzle");

  struct Stage {
    uint4 centroids[STAGES][PANEL * VECTORS], rows[STAGES][TILE * VECTORS];
  };

  static FK_DEVICE int lane() { return threadIdx.x % 32; }
  static FK_DEVICE int warp_row() { return threadIdx.x / 64 * 64; }
  static FK_DEVICE int warp_column() { return threadIdx.x / 32 % 2 * 64; }

  // Where mma leaves its results.
  static FK_DEVICE int row(int r) { return warp_row() + r * 8 + lane() / 4; }
  static FK_DEVICE int holder() { return warp_column() / 16 + lane() % 4; }
  static FK_DEVICE int column(int holder, int c) {
    return holder / 4 * 64 + holder % 4 * 2 + c / 2 * 8 + c % 2;
  }

  static FK_DEVICE float row_norm(const RowFacts& row) { return row.norm; }
  static FK_DEVICE float centroid_norm(const Operands& in, int j) { return in.norms[j]; }

  // The relative error of the accumulator, over all its steps of 16 features.
  static FK_DEVICE float accumulation(const Operands& in) {
    return (half_vectors(in.rows.d) / 2 + 2) * (48 * ULP);
  }
  static FK_DEVICE Error error(const Operands& in, const RowFacts& row) {
    // The error grows with |c|^2, which is at most the largest, and at most 2 |x|^2 + 2 distance^2.
    const float gamma = accumulation(in), largest = in.table->half_norm;
    if (largest < 3 * row.norm) {
      return in.half_error(row, gamma * (row.norm + largest), 0.5f * gamma + PACKING);
    }
    return in.half_error(row, 3 * gamma * row.norm, 2.5f * gamma + PACKING);
  }

  // Any eight consecutive points put one vector each in all eight groups of four banks.
  static FK_DEVICE int swizzled(int point, int vector) {
    return point * VECTORS + (vector ^ (point / 2 % VECTORS));
  }

  // Walks the (panel, slab) pairs ahead of the arithmetic.
  struct Loader {
    const Operands& in;
    const Board& board;
    Stage& stage;
    int left;  // centroids, from the panel being loaded on
    unsigned slabs;
    unsigned first = 0, slab = 0, slot = 0;

    // Points from `real` on are filled with zeros, which costs no traffic.
    FK_DEVICE void copy(uint4* to, const uint4* from, const int* points, int real) const {
      const int point = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
      const char* const start = reinterpret_cast<const char*>(from + (slab * VECTORS + vector));
      const unsigned pitch = slabs * VECTORS * sizeof(uint4);
      unsigned ids[COPIES];
#pragma unroll
      for (int i = 0; i < COPIES; ++i) ids[i] = points[point + i * SWEEP];
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const bool wanted = real == TILE || point + i * SWEEP < real;
        cp_async16(to + swizzled(point, vector) + i * SWEEP * VECTORS,
                   start + Counter(ids[i]) * pitch, wanted ? 16 : 0);
      }
    }

    FK_DEVICE void advance() {
      if (left > 0) {
        if (slabs > STAGES) copy(stage.rows[slot], in.row_halves, board.rows, TILE);
        if (left >= PANEL) {  // apart, so that a whole panel pays for no test
          copy(stage.centroids[slot], in.halves, board.picks + first, TILE);
        } else {
          copy(stage.centroids[slot], in.halves, board.picks + first, left);
        }
      }
      cp_async_commit();
      slot = (slot + 1) % STAGES;
      if (++slab == slabs) slab = 0, first += PANEL, left -= PANEL;
    }
  };

  static FK_DEVICE Loader loader_of(const Operands& in, const Board& board, Stage& stage,
                                    int count) {
    return {in, board, stage, count, unsigned(half_vectors(in.rows.d) / VECTORS)};
  }

  // Starts to load the board's rows, if the stage can hold them whole.
  static FK_DEVICE void hold_rows(const Operands& in, const Board& board, Stage& stage) {
    Loader loader = loader_of(in, board, stage, 0);
    if (loader.slabs > STAGES) return;
#pragma unroll 1
    for (; loader.slab < loader.slabs; ++loader.slab) {
      loader.copy(stage.rows[loader.slab], in.row_halves, board.rows, TILE);
    }
    cp_async_commit();
  }

  // For rows that were held but perhaps never swept.
  static FK_DEVICE void drop_rows() { cp_async_wait<0>(); }

  // An upper bound on the distance from the thread's row to centroid `label`. The block calls it
  // together. A warp's rows share few centroids, so each of those is loaded once.
  static FK_DEVICE float distance_at_most(const Operands& in, Board& board, Stage& stage,
                                          int label) {
    __shared__ int distinct;
    const int t = thread_index(), leader = __ffs(__match_any_sync(WARP, label)) - 1;
    const RowFacts facts = in.facts[board.rows[t]];
    board.picks[t] = 0;
    if (t == 0) distinct = 0;
    __syncthreads();
    int place = 0;
    if (t % 32 == leader) board.picks[place = atomicAdd(&distinct, 1)] = label;
    place = __shfl_sync(WARP, place, leader);
    __syncthreads();

    Loader loader = loader_of(in, board, stage, distinct);
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) loader.advance();
    float sum = 0;
#pragma unroll 1
    for (unsigned slab = 0; slab < loader.slabs; ++slab) {
      cp_async_wait<STAGES - 1>();
      __syncthreads();
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        sum = add_squares(sum, stage.rows[loader.slot][swizzled(t, v)],
                          stage.centroids[loader.slot][swizzled(place, v)]);
      }
      __syncthreads();
      loader.advance();
    }
    return in.half_error(facts, 0, in.summation()).upper(sum);
  }

  // A warp's operands for 16 features.
  struct Fragments {
    unsigned rows[4][4], centroids[4][4];

    FK_DEVICE void read(const uint4* row_slab, const uint4* centroid_slab, int half) {
      row_slab += swizzled(warp_row() + lane() % 16, 2 * half + lane() / 16);
      centroid_slab +=
          swizzled(warp_column() + lane() / 16 * 8 + lane() % 8, 2 * half + lane() / 8 % 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ldmatrix_x4(rows[i], row_slab + i * 16 * VECTORS);
        ldmatrix_x4(centroids[i], centroid_slab + i * 16 * VECTORS);
      }
    }

    FK_DEVICE void multiply(float (&scores)[THREAD_ROWS][COLUMNS]) const {
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; r += 2) {
#pragma unroll
        for (int c = 0; c < COLUMNS; c += 2) {
          float sums[4] = {scores[r][c], scores[r][c + 1], scores[r + 1][c], scores[r + 1][c + 1]};
          mma(sums, rows[r / 2], centroids[c / 4][c % 4], centroids[c / 4][c % 4 + 1]);
          scores[r][c] = sums[0], scores[r][c + 1] = sums[1];
          scores[r + 1][c] = sums[2], scores[r + 1][c + 1] = sums[3];
        }
      }
    }
  };

  // Calls `rank(scores, first)` for the panel at each position `first` below `count`.
  template <class Rank>
  static FK_DEVICE void sweep(const Operands& in, const Board& board, Stage& stage, int count,
                              Rank rank) {
    Loader loader = loader_of(in, board, stage, count);
    const int slabs = loader.slabs;
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) loader.advance();
    cp_async_wait<STAGES - 1>();
    __syncthreads();

    // The loader is a full ring ahead, so its next slot is the one being read.
    const auto read = [&](Fragments& into, int slab, int half) {
      const int slot = loader.slot;
      into.read(stage.rows[slabs > STAGES ? slot : slab], stage.centroids[slot], half);
    };
    for (int first = 0; first < count; first += PANEL) {
      float scores[THREAD_ROWS][COLUMNS];
      Fragments early, late;
      read(early, 0, 0);
      start_scores<Tensor>(scores, board, first);
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        read(late, slab, 1);
        early.multiply(scores);
        cp_async_wait<STAGES - 2>();
        __syncthreads();  // the next slab has landed, and every warp has read this one
        loader.advance();
        if (slab + 1 < slabs) read(early, slab + 1, 0);
        late.multiply(scores);
      }
      rank(scores, first);
    }
  }
};
