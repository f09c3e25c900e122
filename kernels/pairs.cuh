// What greedy k-means++'s search hands to its choice.
#pragma once
#include "rows.cuh"

constexpr int MAX_PROPOSALS = 512;  // in one pass

struct alignas(16) Pair {
  int row, proposal;
  double distance;
};

// The pairs are in no order. `*listed` is past the `capacity` if some did not fit.
#define PAIRS_PARAMETERS Pair* pairs, int capacity, Counter* listed
