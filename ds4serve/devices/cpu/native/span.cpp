#include "span.h"

#include <algorithm>
#include <cmath>

namespace {

constexpr int VECTORS = 32 / LANES < 4 ? 32 / LANES : 4, COLUMNS = VECTORS * LANES;
constexpr int LINE = 64 / sizeof(Half);

struct Matrix {
  const float* data;
  Int stride;
};

// Calls keep(row, column, vector) with rows `first` to `end` of a b. Each sum runs over the depth in order. The columns
// are rounded up to a multiple of COLUMNS.
template <int ROWS = 3, class Keep>
void product(Matrix a, Int first, Int end, Int depth, Matrix b, Int columns, Keep keep) {
  for (; first + ROWS <= end; first += ROWS) {
    for (Int column = 0; column < columns; column += COLUMNS) {
      Floats sums[ROWS][VECTORS] = {};
      for (Int k = 0; k < depth; k++) {
        Floats left[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++) left[r] = splat(a.data[(first + r) * a.stride + k]);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          Floats right = in_register(load(b.data + k * b.stride + column + v * LANES));
          UNROLLED for (int r = 0; r < ROWS; r++) sums[r][v] = multiply_add(left[r], right, sums[r][v]);
        }
      }
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) keep(first + r, column + v * LANES, sums[r][v]);
      }
    }
  }
  if constexpr (ROWS > 1) product<ROWS - 1>(a, first, end, depth, b, columns, keep);
}

void prefetch(const CachedRows& upcoming, Int row, Int width) {
  for (Int i = 0; row < upcoming.count && i < width; i += LINE) __builtin_prefetch(upcoming.rows[row] + i);
}

void widen_keys(const CachedRows& keys, const CachedRows& upcoming, Int width, float* out) {
  for (Int first = 0; first < divide_up(keys.count, COLUMNS) * COLUMNS; first += LANES) {
    const Half* sources[LANES];  // the last row stands in for missing ones, whose scores are masked
    for (int i = 0; i < LANES; i++) sources[i] = keys.rows[std::min(first + i, keys.count - 1)];
    for (int i = 0; i < LANES; i++) prefetch(upcoming, first + i, width);
    for (Int column = 0; column < width; column += LANES) {
      Floats square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_halves(sources[i] + column);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(out + (column + i) * SPAN + first, square[i]);
    }
  }
}

void widen_values(const CachedRows& values, const CachedRows& upcoming, Int width, float* out) {
  for (Int row = 0; row < values.count; row++) {
    const Half* source = values.rows[row];
    prefetch(upcoming, row, width);
    for (Int i = 0; i < width; i += LANES) store(out + row * width + i, load_halves(source + i));
  }
}

}  // namespace

Queries::Queries(Int count, Int width, Scratch& scratch)
    : count_(count),
      width_(width),
      queries_(scratch.take<float>(count * width)),
      sums_(scratch.take<float>(count * width)),
      maxima_(scratch.take<float>(count)),
      masses_(scratch.take<float>(count)),
      factors_(scratch.take<Factors>(count)),
      scores_(scratch.take<float>(count * SPAN)),
      widened_(scratch.take<float>(width * SPAN)) {
  std::fill_n(sums_, count * width, 0);
  std::fill_n(maxima_, count, -INFINITY);
  std::fill_n(masses_, count, 0);
}

const float* Queries::scores(const CachedRows& keys, const CachedRows& upcoming) {
  widen_keys(keys, upcoming, width_, widened_);
  product({queries_, width_}, 0, count_, width_, {widened_, SPAN}, keys.count,
          [out = scores_](Int query, Int key, Floats scores) { store(out + query * SPAN + key, scores); });
  return scores_;
}

void Queries::attend(const CachedRows& keys, const CachedRows& values, const CachedRows& upcoming, const Int* visible,
                     float scale) {
  scores(keys, values);
  for (Int query = 0; query < count_; query++) {
    if (visible[query]) factors_[query] = weigh(query, visible[query], scale);
  }
  widen_values(values, upcoming, width_, widened_);
  auto add = [sums = sums_, factors = factors_, width = width_](Int query, Int column, Floats added) {
    float* past = sums + query * width + column;
    store(past, load(past) * factors[query].past + added * factors[query].added);
  };
  // A hidden value is left out rather than given no weight, since it may not be finite.
  for (Int first = 0, end = 0; first < count_; first = end) {
    while (end < count_ && visible[end] == visible[first]) end++;
    if (visible[first]) product({scores_, SPAN}, first, end, visible[first], {widened_, width_}, width_, add);
  }
}

void Queries::add_sink(Int query, float logit) {
  float factor = merge(query, logit, 1).past;
  for (Int i = 0; i < width_; i++) sums_[query * width_ + i] *= factor;
}

void Queries::finish(Int query, float* out) const {
  float inverse = masses_[query] == 0 ? 0 : 1 / masses_[query];  // a padding row sees nothing
  const float* sums = sums_ + query * width_;
  for (Int i = 0, width = width_; i < width; i++) out[i] = sums[i] * inverse;
}

// Brings a query's running mass and one more to their common maximum, and says how to scale their sums.
Queries::Factors Queries::merge(Int query, float maximum, float mass) {
  Floats maxima = {maxima_[query], maximum};
  maxima_[query] = std::max(maxima[0], maximum);
  Floats decay = exponential(maxima - maxima_[query]);
  masses_[query] = masses_[query] * decay[0] + mass * decay[1];
  return {decay[0], decay[1]};
}

// Turns a query's scores into weights, in place.
Queries::Factors Queries::weigh(Int query, Int visible, float scale) {
  Ints lanes = {};
  for (int i = 0; i < LANES; i++) lanes[i] = i;
  float* row = scores_ + query * SPAN;
  Floats maxima = splat(-INFINITY), masses = {};
  for (int i = 0; i < visible; i += LANES) {
    Floats scaled = lanes < int(visible - i) ? load(row + i) * scale : splat(-INFINITY);
    maxima = larger(maxima, scaled);
    store(row + i, scaled);
  }
  float maximum = lane_max(maxima);
  for (int i = 0; i < visible; i += LANES) {
    Floats weights = exponential(load(row + i) - maximum);
    masses += weights;
    store(row + i, weights);
  }
  return merge(query, maximum, lane_sum(masses));
}
