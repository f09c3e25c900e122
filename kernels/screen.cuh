// The two low-precision screens, and how far a true distance can be from their scores.
//
// A screen works on points that are centred and scaled by a power of two, then rounded to float32
// ("singles") or on to fp16 ("halves"). Its score is the squared distance between the rounded
// points. docs/cuda.md derives the constants.
#pragma once
#include "rows.cuh"

constexpr float ULP = 0x1p-24f;          // float32's unit roundoff
constexpr float OUTWARD = 0x1p-19f;      // covers the rounding of a bound's own arithmetic
constexpr float FLOOR = 0x1p-50f;        // covers underflow, in float32 and in float64
constexpr float PACKING = 0x1p-16f;      // a score's relative change when it carries an index
constexpr float HALF_NORMAL = 0x1p-14f;  // halves below this are stored as zero
constexpr float FAR = 1e30f;             // the score of padding; no real one reaches half of it
constexpr int SLAB = 32;                 // halves are padded to a multiple of this many features

// A margin is the top half of a positive float32. The sign marks it as being measured again.
constexpr unsigned PICKED = 0x8000;

struct alignas(16) RowFacts {
  float norm;             // squared, of the halves
  float half_residual;    // at least the distance from the true point to its halves
  float single_residual;  // the same for its singles, plus its share of a centroid's
  float gain;             // what a stored value is multiplied by
};

// The largest of each among the centroids.
struct TableFacts {
  float half_ratio;  // the residual over the norm, as is the next
  float single_ratio;
  float half_residual;
  float half_norm;  // squared
  float drift;
};

FK_DEVICE int half_vectors(int d) { return (d + SLAB - 1) / SLAB * (SLAB / 8); }  // of 16 bytes

// Adds the squared differences of eight halves. A centroid's are stored times -2.
FK_DEVICE float add_squares(float sum, uint4 row, uint4 centroid) {
  const unsigned xs[] = {row.x, row.y, row.z, row.w};
  const unsigned cs[] = {centroid.x, centroid.y, centroid.z, centroid.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float difference =
        half_to_float(xs[i / 2] >> i % 2 * 16) + 0.5f * half_to_float(cs[i / 2] >> i % 2 * 16);
    sum += difference * difference;
  }
  return sum;
}

// The most that storing small halves as zero moves a point.
FK_DEVICE float flush_residual(int d) { return sqrt_approx(float(d)) * (1.125f * HALF_NORMAL); }

#define SPACE_PARAMETERS const double* origin, const float* shift, double scale
#define SPACE_ARGUMENTS Space{origin, shift, scale}

struct Space {
  const double* origin;
  const float* shift;  // origin * scale
  double scale;

  // Only float64 data pays for float64 arithmetic.
  template <class Stored>
  FK_DEVICE float single(const Rows& rows, const Stored* all, Offset row, int f, float gain) const {
    return __fmaf_rn(as_float(all[row * rows.d + f]), gain, -shift[f]);
  }
  FK_DEVICE float single(const Rows& rows, const double* all, Offset row, int f, float) const {
    return narrow((rows.normalised(all[row * rows.d + f], row) - origin[f]) * scale);
  }
};

// For one row: the true distance lies within a factor 1 +- `relative`, and then within `residual`,
// of the root of a number that is within `square` of the score.
struct Error {
  float square, relative, residual;

  // `of_score` is a relative error in the score, `of_centroid` one in a centroid's position.
  static FK_DEVICE Error of(float square, float of_score, float of_centroid, float residual) {
    const float first_order = 0.5f * of_score + of_centroid + OUTWARD;
    if (!(first_order < 0.25f && residual < infinity())) return {0, 0, infinity()};
    return {square + FLOOR * FLOOR, first_order * (1 + 4 * first_order),
            residual * (1 + OUTWARD) + FLOOR};
  }

  FK_DEVICE float upper(float score) const {
    return sqrt_approx(fmaxf(score + square, 0)) * (1 + relative) + residual;
  }
  FK_DEVICE float lower(float score) const {
    return fmaxf(sqrt_approx(fmaxf(score - square, 0)) * (1 - relative) - residual, 0);
  }
};

#define OPERANDS_PARAMETERS                                                                   \
  ROWS_PARAMETERS, SPACE_PARAMETERS, const RowFacts* facts, const uint4* row_halves, int k,   \
  const TableFacts* table, const float* singles, const uint4* halves, const float* norms
#define OPERANDS_ARGUMENTS \
  Operands{ROWS_ARGUMENTS, SPACE_ARGUMENTS, facts, row_halves, k, table, singles, halves, norms}

// Rows and centroids as the screens read them. Without tensor cores the halves are null.
struct Operands {
  Rows rows;
  Space space;
  const RowFacts* facts;
  const uint4* row_halves;
  int k;
  const TableFacts* table;
  const float* singles;  // of the centroids, as are the next two
  const uint4* halves;   // times -2
  const float* norms;    // squared, of the halves

  // The relative error of a float32 sum of squared differences.
  FK_DEVICE float summation() const { return (rows.d + 8) * (1.125f * ULP); }

  FK_DEVICE Error single_error(const RowFacts& row, float square, float of_score) const {
    return Error::of(square, of_score, table->single_ratio, row.single_residual);
  }

  // A centroid's residual is at most the largest one. If a far centroid makes that too much for
  // this row, the other bound is the ratio times |x| + distance, which no other centroid affects.
  FK_DEVICE Error half_error(const RowFacts& row, float square, float of_score) const {
    const float near = table->half_ratio * sqrt_approx(row.norm);
    if (table->half_residual < 2 * near) {
      return Error::of(square, of_score, 0, row.half_residual + table->half_residual);
    }
    const float centroid = near + flush_residual(rows.d);
    return Error::of(square, of_score, table->half_ratio, row.half_residual + centroid);
  }
};
