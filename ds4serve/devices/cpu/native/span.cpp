#include "span.h"

#include <algorithm>
#include <cmath>

namespace {

constexpr int VECTORS = 32 / LANES < 4 ? 32 / LANES : 4, COLUMNS = VECTORS * LANES;

struct Matrix {
  const float* data;
  Int stride;
};

// out = a b, where `out` has b's stride. Each sum runs over the depth in order. Columns are rounded up to COLUMNS.
template <int ROWS = 3>
void product(Matrix a, Int rows, Int depth, Matrix b, Int columns, float* out) {
  for (; rows >= ROWS; rows -= ROWS, a.data += ROWS * a.stride, out += ROWS * b.stride) {
    for (Int column = 0; column < columns; column += COLUMNS) {
      Floats sums[ROWS][VECTORS] = {};
      for (Int k = 0; k < depth; k++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          Floats right = load(b.data + k * b.stride + column + v * LANES);
          UNROLLED for (int r = 0; r < ROWS; r++) {
            sums[r][v] = multiply_add(splat(a.data[r * a.stride + k]), right, sums[r][v]);
          }
        }
      }
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) store(out + r * b.stride + column + v * LANES, sums[r][v]);
      }
    }
  }
  if constexpr (ROWS > 1) product<ROWS - 1>(a, rows, depth, b, columns, out);
}

struct Factors {
  float past, added;
};

// Brings a head's running mass and one more to their common maximum, and says how to scale their sums.
Factors merge(float& maximum, float& mass, float added_maximum, float added_mass) {
  float decay = exponential(splat(-std::abs(maximum - added_maximum)))[0];
  Factors factors = added_maximum > maximum ? Factors{decay, 1} : Factors{1, decay};
  maximum = std::max(maximum, added_maximum);
  mass = mass * factors.past + added_mass * factors.added;
  return factors;
}

}  // namespace

Attended::Attended(Int heads, Int width, Scratch& scratch)
    : heads(heads),
      width(width),
      sums(scratch.take<float>(heads * width)),
      maxima(scratch.take<float>(heads)),
      masses(scratch.take<float>(heads)) {
  std::fill_n(sums, heads * width, 0);
  std::fill_n(maxima, heads, -INFINITY);
  std::fill_n(masses, heads, 0);
}

void Attended::add_sink(Int head, float logit) {
  float factor = merge(maxima[head], masses[head], logit, 1).past;
  for (Int i = 0; i < width; i++) sums[head * width + i] *= factor;
}

void Attended::finish(float* out) const {
  for (Int head = 0; head < heads; head++) {
    float inverse = masses[head] == 0 ? 0 : 1 / masses[head];  // a padding row sees nothing
    for (Int i = head * width; i < (head + 1) * width; i++) out[i] = sums[i] * inverse;
  }
}

Span::Span(Int heads, Int width, Scratch& scratch)
    : width_(width),
      keys_(scratch.take<float>(width * SPAN)),
      values_(scratch.take<float>(SPAN * width)),
      scores_(scratch.take<float>(heads * SPAN)),
      sums_(scratch.take<float>(heads * width)),
      maxima_(scratch.take<float>(heads)),
      masses_(scratch.take<float>(heads)) {}

void Span::load_keys(const Half* const* rows, Int count) {
  const Int width = width_;
  float* keys = keys_;
  for (Int first = 0; first < divide_up(count, COLUMNS) * COLUMNS; first += LANES) {
    const Half* sources[LANES];  // the last row stands in for missing ones, whose scores are masked
    for (int i = 0; i < LANES; i++) sources[i] = rows[std::min(first + i, count - 1)];
    for (Int column = 0; column < width; column += LANES) {
      Floats square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_halves(sources[i] + column);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(keys + (column + i) * SPAN + first, square[i]);
    }
  }
}

void Span::load_values(const Half* const* rows, Int count) {
  const Int width = width_;
  for (Int row = 0; row < count; row++) {
    const Half* source = rows[row];
    float* target = values_ + row * width;
    for (Int i = 0; i < width; i += LANES) store(target + i, load_halves(source + i));
  }
}

float* Span::scores(const float* queries, Int heads, Int count) {
  product({queries, width_}, heads, width_, {keys_, SPAN}, count, scores_);
  return scores_;
}

void Span::attend(const float* queries, float scale, Int count, Attended& result) {
  const Int width = width_;
  scores(queries, result.heads, count);
  Ints lanes = {};
  for (int i = 0; i < LANES; i++) lanes[i] = i;
  for (Int head = 0; head < result.heads; head++) {
    float* row = scores_ + head * SPAN;
    Floats maxima = splat(-INFINITY), masses = {};
    for (int i = 0; i < count; i += LANES) {
      Floats scaled = lanes < int(count - i) ? load(row + i) * scale : splat(-INFINITY);
      maxima = larger(maxima, scaled);
      store(row + i, scaled);
    }
    float maximum = lane_max(maxima);
    for (int i = 0; i < count; i += LANES) {
      Floats weights = exponential(load(row + i) - maximum);
      masses += weights;
      store(row + i, weights);
    }
    maxima_[head] = maximum;
    masses_[head] = lane_sum(masses);
  }
  product({scores_, SPAN}, result.heads, count, {values_, width}, width, sums_);
  for (Int head = 0; head < result.heads; head++) {
    auto [past, added] = merge(result.maxima[head], result.masses[head], maxima_[head], masses_[head]);
    float *sums = result.sums + head * width, *more = sums_ + head * width;
    for (Int i = 0; i < width; i += LANES) store(sums + i, load(sums + i) * past + load(more + i) * added);
  }
}
