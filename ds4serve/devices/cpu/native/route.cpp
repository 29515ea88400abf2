// Choosing each row's experts.
#include <algorithm>
#include <numeric>

#include "calls.h"
#include "vectors.h"

namespace {

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// The best first, and the lowest index among equals. NaN ranks last.
void choose(const float* affinities, const View& bias, Int experts, Int used, int32_t* out, Scratch& scratch) {
  float* ranks = scratch.take<float>(experts);
  int32_t* order = scratch.take<int32_t>(experts);
  for (Int e = 0; e < experts; e++) {
    float rank = bias ? affinities[e] + *bias.row(e) : affinities[e];
    ranks[e] = std::isnan(rank) ? -INFINITY : rank;
  }
  std::iota(order, order + experts, 0);
  std::partial_sort_copy(order, order + experts, out, out + used,
                         [&](int a, int b) { return ranks[a] > ranks[b] || (ranks[a] == ranks[b] && a < b); });
}

}  // namespace

void Route::run(Machine& machine) const {
  Int experts = weights.rows, used = routing.experts.columns;
  float* logits = float_products(machine, weights, x);
  machine.pool.for_each(x.rows, [&](Int row, Scratch& scratch) {
    int32_t* chosen = routing.experts.row<int32_t>(row);
    float *shares = routing.weights.row(row), *affinities = logits + row * experts;
    if (positions.integer(row) < 0) {
      std::fill_n(chosen, used, -1);
      std::fill_n(shares, used, 0);
      return;
    }
    for (Int e = 0; !softmax && e < experts; e++) affinities[e] = std::sqrt(softplus(affinities[e]));
    if (by_token) {
      std::copy_n(by_token.row<int32_t>(tokens.integer(row)), used, chosen);
    } else {
      choose(affinities, bias, experts, used, chosen, scratch);
    }

    for (Int i = 0; i < used; i++) shares[i] = affinities[chosen[i]];
    float maximum = *std::max_element(shares, shares + used);
    for (Int i = 0; softmax && i < used; i++) shares[i] = std::exp(shares[i] - maximum);
    float sum = std::max(std::accumulate(shares, shares + used, 0.0f), 0x1p-14f), factor = softmax ? 1 : scale;
    for (Int i = 0; i < used; i++) shares[i] = factor * shares[i] / sum;
  });
}
