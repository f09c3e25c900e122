// The hot kernel: the nearest centroids of (some rows) among (some centroids), with no distance
// ever stored.
//
// One tile may have a hundred times the candidates of the next, so the grid is persistent and
// blocks draw tiles from a counter, the heaviest first. A block takes 128 gathered rows, lists up
// to 1024 centroids, and has its engine sweep them a panel at a time. Thread t then speaks for row
// t: it gives the row a label, or two candidates for `commit` to settle, or a place in the queue of
// a wider kernel.
#include "margins.cuh"
#include "portable.cuh"
#include "ranking.cuh"
#include "split.cuh"
#if __CUDA_ARCH__ >= 800
#include "tensor.cuh"
#endif

// Elkan's test. Lists the centroids whose margins are used up, a segment at a time. A thread looks
// at 32 margins at once, and keeps as bits the picks that the segment has no room for.
//
// A row's own centroid is no farther than `own`, so its margin is never positive and it is picked.
struct Picker {
  static constexpr int WINDOW = 32 * TILE;
  static constexpr int BATCH = 8;  // margins that are loaded before any is stored, so loads overlap
  int last_window;
  unsigned pendings[TILE];
  float growths[TILE / 32];

  // Each thread gives the most that any of its rows' `own` grew.
  FK_DEVICE void expect(float growth) {
    for (int by = 1; by < 32; by *= 2) growth = fmaxf(growth, __shfl_xor_sync(WARP, growth, by));
    if (thread_index() % 32 == 0) growths[thread_index() / 32] = growth + fabsf(growth) * OUTWARD;
  }

  // The thread's picks in a window. With `drifts` it ages the margins; without, it reads the marks
  // that the tile's earlier rows left.
  FK_DEVICE unsigned look(unsigned short* margins, int k, const float* drifts, int window) const {
    float growth = -infinity();
    for (float other : growths) growth = fmaxf(growth, other);
    unsigned picked = 0;
#pragma unroll 1
    for (int bit = 0; bit < 32 && window + bit * TILE < k; bit += BATCH) {
      const int first = window + bit * TILE + thread_index();
      unsigned margin[BATCH];
      float drift[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const int j = first + b * TILE;
        margin[b] = j < k ? margins[j] : 0;
        drift[b] = j < k && drifts ? drifts[j] : 0;
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const int j = first + b * TILE;
        const float left = aged_margin(margin[b], drift[b], growth);
        if (drifts && left > 0) margins[j] = __float_as_uint(left) >> 16;
        if (j < k && (drifts ? left == 0 : margin[b] & PICKED)) picked |= 1u << (bit + b);
      }
    }
    return picked;
  }

  FK_DEVICE void restart() {
    if (thread_index() == 0) last_window = -WINDOW;
    pendings[thread_index()] = 0;
  }

  // Returns how many it listed. Fewer than SEGMENT means that none are left.
  FK_DEVICE int list(unsigned short* margins, int k, const float* drifts, int* picks) {
    __shared__ int listed;
    if (thread_index() == 0) listed = 0;
    __syncthreads();
    int window = last_window;
    unsigned pending = pendings[thread_index()];
    while (true) {
      if (k - window > WINDOW && !__syncthreads_or(pending)) {
        window += WINDOW;
        pending = look(margins, k, drifts, window);
      }
      int place = pending ? atomicAdd(&listed, __popc(pending)) : 0;
      for (; pending && place < SEGMENT; pending &= pending - 1) {
        picks[place++] = window + (__ffs(pending) - 1) * TILE + thread_index();
      }
      __syncthreads();
      const int count = listed;
      if (count >= SEGMENT || k - window <= WINDOW) {
        if (thread_index() == 0) last_window = window;
        pendings[thread_index()] = pending;
        return min(count, SEGMENT);
      }
    }
  }
};

// Sweeps the listed centroids and adds what the row's holders found to its `nearest`.
template <class Engine, class Ranking>
FK_DEVICE void rank_segment(const Operands& in, const Board& board, int count, const float* reaches,
                            unsigned* least, Nearest& nearest) {
  using Stage = typename Engine::Stage;
  using Keys = float[Ranking::DEPTH][HOLDERS][TILE + 32 / Engine::HOLDER_LANES];
  static_assert(sizeof(Keys) <= sizeof(Stage) - sizeof(Stage::rows), "the keys spare the rows");
  static_assert(Engine::PANEL == HOLDERS * Engine::COLUMNS && SEGMENT % Engine::PANEL == 0, "");

  Ranking ranking(reaches, least);
  Engine::sweep(in, board, dynamic_shared<Stage>(), count,
                [&](const auto& scores, int first) { ranking.add(scores, first); });

  Keys& keys = dynamic_shared<Keys>();  // a sweep's last barrier follows its last read
#pragma unroll
  for (int depth = 0; depth < Ranking::DEPTH; ++depth) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      keys[depth][Engine::holder()][Engine::row(r)] = ranking.key(r, depth);
    }
  }
  __syncthreads();
  Nearest found = nearest;
  for (int holder = 0; holder < HOLDERS; ++holder) {
    for (int depth = 0; depth < Ranking::DEPTH - 1; ++depth) {
      const float key = keys[depth][holder][thread_index()];
      if (!(key < FAR / 2)) continue;
      const int code = __float_as_uint(key) % CODES, panel = code / Engine::COLUMNS;
      const int position = panel * Engine::PANEL + Engine::column(holder, code % Engine::COLUMNS);
      found.add(key, board.picks[position]);
    }
    // The holder's last key stands for all that it dropped.
    found.rest = fminf(found.rest, keys[Ranking::DEPTH - 1][holder][thread_index()]);
  }
  nearest = found;
}

// A block's piece of work: `rows` of the list, from `start`, of which it has `done` some.
struct Task {
  int item, start, rows, done;

  static FK_DEVICE Task of(int item, const Split& split, int total, int size) {
    if (item >= split.items()) return {item, 0, 0, 0};
    const int start = split.tile(item) * size;
    return {item, start, min(size, total - start), 0};
  }
};

// Stores the margins that these rows gave. The mark stays until the tile's last rows have been.
template <class Engine>
FK_DEVICE void keep_margins(const Operands& in, const Board& board, int count,
                            const unsigned* least, bool first_rows, bool last_rows,
                            unsigned short* line) {
  // No row has a larger relative error than one at the origin. If its bound fails, assume the most.
  const Error widest = Engine::error(in, RowFacts{});
  const float inward = widest.residual < infinity() ? 1 - OUTWARD - widest.relative : 0;
  for (int i = thread_index(); i < count; i += TILE) {
    const unsigned margin = __float_as_uint(__uint_as_float(least[i]) * inward) >> 16;
    unsigned short& kept = line[board.picks[i]];
    kept = (last_rows ? 0 : PICKED) | (first_rows ? margin : min(margin, kept & ~PICKED));
  }
}

// What a row's scores prove. Its nearest centroid is among the two found if it is `paired`, and is
// the first of them if it is also `decided`. The bounds hold whichever centroid it gets.
struct Verdict {
  bool paired, decided;
  float upper, lower;

  static FK_DEVICE Verdict of(const Nearest& found, const Baseline& baseline) {
    const Error& error = baseline.error;
    const auto at_least = [&](float score) { return error.lower(score + baseline.offset); };
    const float upper =
        found.best < FAR / 2 ? error.upper(found.best + baseline.offset) : infinity();
    const float others = at_least(fminf(found.second, found.rest));
    const bool decided = upper < others;
    return {upper < at_least(found.rest), decided, upper,
            decided ? others : at_least(fminf(found.best, found.rest))};
  }
};

// The rows are `list[: *list_count]`; a null count means n, and a null list all rows in order.
// With TILES, each `size` of them share a line of `margins`, and `lines` and `sizes` are the
// Schedule. The block measures `own` again on the rows that it has loaded to sweep.
// `upper`, `lower` and `tally` may be null. `ticket`, `arrivals` and `queue_count` start at zero.
template <class Engine, bool TILES>
__global__ void __launch_bounds__(TILE, 2)
rectangle(OPERANDS_PARAMETERS, GROUPS_PARAMETERS, const int* list, const int* list_count, int size,
          float* own, unsigned short* margins, const float* drifts, const int* labels, int* lines,
          const int* sizes, float* upper, float* lower, int2* choices, int* queue, int* queue_count,
          int* ticket, int* arrivals, Nearest* partial, Counter* tally) {
  // Whatever must outlast a sweep is here, because the sweep needs the registers. For the same
  // reason this file calls `thread_index`, whose results the compiler cannot keep.
  __shared__ Board board;
  __shared__ Nearest nearest[TILE];
  __shared__ float reaches[TILE], starts[TILE];
  __shared__ unsigned least[SEGMENT];
  __shared__ Range ranges[TILE], turn, share;
  __shared__ Picker picker;
  __shared__ Split split;
  __shared__ Task task;
  __shared__ int grade_sizes[GRADES];
  const Operands in = OPERANDS_ARGUMENTS;
  auto& stage = dynamic_shared<typename Engine::Stage>();
  const auto total = [&] { return list_count ? *list_count : n; };
  const auto baseline = [&](int t) {
    return Baseline::of<Engine, TILES>(in, board.rows[t], TILES ? own[board.rows[t]] : 0);
  };
  const auto line = [&] { return margins + Offset(task.item) * k; };
  const auto real = [&] { return min(TILE, task.rows - task.done); };
  const auto take_task = [&](int drawn) {
    if (TILES && drawn < split.tiles) drawn = Schedule{lines, grade_sizes, split.tiles}.tile(drawn);
    task = Task::of(drawn, split, total(), size);
  };
  const auto take_rows = [&](int first) {
    const int place = task.start + min(first + thread_index(), task.rows - 1);
    board.rows[thread_index()] = list ? list[place] : place;
    __syncthreads();
    Engine::hold_rows(in, board, stage);
  };
  if (TILES && threadIdx.x < GRADES) grade_sizes[threadIdx.x] = sizes[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) {
    split = Split::of(total(), size, k, Engine::PANEL, !TILES);
    take_task(blockIdx.x);
  }

  while (true) {
    __syncthreads();
    if (task.rows == 0) return;
    int t = thread_index();

    if (TILES && task.done == 0) {
      float growth = -infinity();  // The first rows are measured last, and so stay in the stage.
      for (int first = (task.rows - 1) / TILE * TILE; first >= 0; first -= TILE) {
        take_rows(first);
        const int row = board.rows[t];
        const float before = own[row];
        const float now = Engine::distance_at_most(in, board, stage, labels[row]);
        if (first + t < task.rows) own[row] = now;
        growth = fmaxf(growth, now < infinity() ? now - before : infinity());
      }
      picker.expect(growth);
      __syncthreads();
    } else {
      take_rows(task.done);
    }
    const Baseline start = baseline(t);
    const float first_score = Engine::row_norm(in.facts[board.rows[t]]) - start.offset;
    (TILES ? board.starts : starts)[t] = t < real() ? first_score : FAR;
    nearest[t] = Nearest::none();

    if constexpr (TILES) {
      reaches[t] = t < real() ? start.reach : 0;
      picker.restart();
      for (int count = SEGMENT; count == SEGMENT;) {
        count = picker.list(line(), k, task.done ? nullptr : drifts, board.picks);
        if (count == 0) break;
        list_centroids<Engine, TILES>(in, board, 0, count);
        for (int i = t; i < SEGMENT; i += TILE) least[i] = __float_as_uint(FAR);
        if (t == 0 && tally) atomicAdd(&tally[COMPUTED], Counter(real()) * count);
        __syncthreads();
        rank_segment<Engine, TileRanking<Engine>>(in, board, count, reaches, least, nearest[t]);
        const bool last_rows = task.rows - task.done <= TILE;
        keep_margins<Engine>(in, board, count, least, task.done == 0, last_rows, line());
        __syncthreads();
      }
    } else {
      ranges[t] = GROUPS_ARGUMENTS.range(board.rows[t], k);
      for (bool begin = true; next_turn(turn, ranges[t], begin); begin = false) {
        const bool playing = t < real() && ranges[t].first == turn.first;
        board.starts[t] = playing ? starts[t] : FAR;
        if (t == 0) share = split.share(task.item, turn, Engine::PANEL);
        const int players = __syncthreads_count(playing);
        if (t == 0 && tally) {
          atomicAdd(&tally[COMPUTED], Counter(players) * (share.end - share.first));
        }
        for (int first = share.first; first < share.end; first += SEGMENT) {
          const int count = min(SEGMENT, share.end - first);
          list_centroids<Engine, TILES>(in, board, first, count);
          __syncthreads();
          rank_segment<Engine, DenseRanking<Engine>>(in, board, count, nullptr, nullptr,
                                                     nearest[t]);
          __syncthreads();
        }
      }
    }

    Engine::drop_rows();
    t = thread_index();
    const bool draws = t == 0 && task.rows - task.done <= TILE;
    const int drawn = draws ? atomicAdd(ticket, 1) : 0;  // the loads below hide the wait
    Nearest found = nearest[t];
    if ((TILES || split.join<TILE>(task.item, found, partial, arrivals)) && t < real()) {
      const int row = board.rows[t];
      const Verdict verdict = Verdict::of(found, baseline(t));
      if (verdict.paired) {
        choices[row] = make_int2(found.best_index, verdict.decided ? -1 : found.second_index);
      } else {
        queue[atomicAdd(queue_count, 1)] = row;
      }
      if (upper) upper[row] = verdict.upper, lower[row] = verdict.lower;
      if (tally && !verdict.decided) atomicAdd(&tally[RECHECKED], Counter(1));
    }
    __syncthreads();  // every thread has read `task`
    if (t == 0) task.done += TILE;
    if (draws) take_task(gridDim.x + drawn);
  }
}
