// A tile's margins after the centroids have moved, and the order in which blocks take the tiles.
#pragma once
#include "screen.cuh"

// What is left of a margin, or zero if it is used up or was unknown.
FK_DEVICE float aged_margin(unsigned margin, float drift, float growth) {
  const float known = __uint_as_float(margin << 16), left = known * (1 - OUTWARD) - drift - growth;
  return known > 0 && left > 0 ? left : 0;
}

constexpr int GRADES = 32;

// The tiles, graded by their work from the most down. Line `g` of `lines` lists `sizes[g]` of them.
struct Schedule {
  int *lines, *sizes;
  int tiles;

  // Four grades an octave. A tile with no candidates still costs about as much as 64.
  FK_DEVICE void add(int tile, int candidates, int k) const {
    const auto octaves = [](int count) { return int(__float_as_uint(float(count) + 64)); };
    const int grade = min((octaves(k) - octaves(min(candidates, k))) >> 21, GRADES - 1);
    lines[grade * tiles + atomicAdd(&sizes[grade], 1)] = tile;
  }

  FK_DEVICE int tile(int turn) const {
    int grade = 0;
    for (; turn >= sizes[grade]; ++grade) turn -= sizes[grade];
    return lines[grade * tiles + turn];
  }
};
