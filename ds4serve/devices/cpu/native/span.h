// Softmax attention, a span of cached rows at a time. Spans are fixed by position, each has its own maximum, and they
// are merged in order, so a query's result doesn't depend on which other queries share the work.
#pragma once

#include "arguments.h"
#include "scratch.h"
#include "simd.h"

constexpr int SPAN = 64;

// The running results of some query heads.
struct Attended {
  Int heads, width;
  float *sums, *maxima, *masses;  // [heads, width], [heads], [heads]

  Attended() = default;
  Attended(Int heads, Int width, Scratch& scratch);

  // Adds e^logit to a head's softmax sum, with no value.
  void add_sink(Int head, float logit);
  void finish(float* out) const;
};

// Cached rows, widened once for all the heads that read them.
class Span {
 public:
  // Up to `heads` queries at a time, of a width that is a multiple of 32.
  Span(Int heads, Int width, Scratch& scratch);

  void load_keys(const Half* const* rows, Int count);
  void load_values(const Half* const* rows, Int count);

  // [heads, SPAN]: each query times the first `count` keys.
  float* scores(const float* queries, Int heads, Int count);

  // Merges the first `count` rows into the result.
  void attend(const float* queries, float scale, Int count, Attended& result);

 private:
  Int width_;
  float *keys_, *values_;  // [width, SPAN], [SPAN, width]
  float *scores_, *sums_;  // [heads, SPAN], [heads, width]
  float *maxima_, *masses_;
};
