// Attention goes by spans of 64 cached rows. Each span has its own softmax, and spans are merged in order, so the bits
// don't depend on which warp or block took which span.
#pragma once
#include "reduce.cuh"

constexpr int SPAN = 64;

// One head's sums over one span, followed by that span's largest score and its sum of weights.
template <int DIM>
DEVICE float* span_result(float* of_row, int span, int heads, int head) {
  return of_row + (span * heads + head) * (DIM + 4);
}

// 32 * CHUNKS columns of a span, straight from the cache into a warp's registers. Lane (g, t) holds columns
// 32c + 8t to 32c + 8t + 7 of rows 8n + g. Queries and results have the same columns in the same lanes.
template <int CHUNKS>
struct SpanRows {
  uint4 parts[8][CHUNKS];

  // address(row) is null for a masked row, which loads as zeros.
  template <class Address>
  DEVICE void load(Address address) {
    const half* rows[8];
#pragma unroll
    for (int n = 0; n < 8; n++) rows[n] = address(8 * n + lane() / 4);
#pragma unroll
    for (int n = 0; n < 8; n++)
#pragma unroll
      for (int c = 0; c < CHUNKS; c++)
        parts[n][c] = rows[n] ? *(const uint4*)(rows[n] + 32 * c + lane() % 4 * 8) : make_uint4(0, 0, 0, 0);
  }

  // Queries g and g + 8 times rows 8n + 2t and 8n + 2t + 1.
  DEVICE void score(const uint4 (&queries)[2][CHUNKS], int n, float (&scores)[4]) const {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) multiply(scores, queries[0][c], queries[1][c], parts[n][c]);
  }

  // Once scored, rows are transposed to serve as values.
  DEVICE void make_values() {
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; i++) {
      uint4& v = parts[i / CHUNKS][i % CHUNKS];
      v = make_uint4(transpose(v.x), transpose(v.y), transpose(v.z), transpose(v.w));
    }
  }

  // The lane's columns of chunk c for its two queries. weights[query][n] is the pair for rows 8n + 2t and 8n + 2t + 1.
  DEVICE void weigh(const unsigned (&weights)[2][8], int c, float (&out)[2][8]) const {
    float sums[4][4] = {};
#pragma unroll
    for (int n = 0; n < 8; n += 2) {
      auto add = [&](float (&sum)[4], unsigned first, unsigned second) {
        mma(sum, weights[0][n], weights[1][n], weights[0][n + 1], weights[1][n + 1], first, second);
      };
      const uint4 &first = parts[n][c], &second = parts[n + 1][c];
      add(sums[0], first.x, second.x), add(sums[1], first.y, second.y);
      add(sums[2], first.z, second.z), add(sums[3], first.w, second.w);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) out[i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
  }
};

// e^(score - largest), where a masked score is minus infinity.
DEVICE float weight_of(float score, float largest) { return score == -INFINITE ? 0 : __expf(score - largest); }

// Turns the scores of query g + 8q into pairs of weights, and returns their largest score and their sum. With MASKED,
// it sees the span's rows up to `last`, or only the last WINDOW of those.
template <bool MASKED, int WINDOW = 0>
DEVICE float2 span_softmax(float (&scores)[8][4], int q, float scale, int last, unsigned (&weights)[8]) {
  float largest = -INFINITE, sum = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    float& score = scores[i / 2][2 * q + i % 2];
    int at = i / 2 * 8 + i % 2, own_last = last - lane() % 4 * 2;
    score = !MASKED || (at <= own_last && (!WINDOW || at > own_last - WINDOW)) ? score * scale : -INFINITE;
    largest = fmaxf(largest, score);
  }
  largest = across_lanes<4>(largest, Max{});
  float shift = largest == -INFINITE ? 0 : largest;
#pragma unroll
  for (int n = 0; n < 8; n++) {
    float first = quick_exp(scores[n][2 * q] - shift), second = quick_exp(scores[n][2 * q + 1] - shift);
    weights[n] = make_pair(first, second), sum += first + second;
  }
  return make_float2(largest, across_lanes<4>(sum, Sum{}));
}

// The lane's part of 32 columns of a query.
DEVICE uint4 query_chunk(float* query, int chunk) {
  uint2 first = four(query + chunk * 32 + lane() % 4 * 8).fp16(),
        second = four(query + chunk * 32 + lane() % 4 * 8 + 4).fp16();
  return make_uint4(first.x, first.y, second.x, second.y);
}

struct Softmax {
  float largest = -INFINITE, sum = 0, old_share, new_share;

  // An empty span changes nothing.
  DEVICE void merge(float span_largest, float span_sum) {
    float both = fmaxf(largest, span_largest);
    old_share = weight_of(largest, both), new_share = weight_of(span_largest, both);
    largest = both, sum = blend(sum, span_sum);
  }

  DEVICE float blend(float so_far, float of_span) const { return fmaf(of_span, new_share, so_far * old_share); }
};

// What a head's sums go through at the end. Either may be absent.
struct Finish {
  View<float> sinks, gates;

  // The function that makes a result of a column's sum. It counts columns from `first`.
  DEVICE auto of(Softmax softmax, int head, int row, int first) const {
    softmax.old_share = 1;
    if (sinks) softmax.merge(sinks.data[head], 1);
    const float* own_gates = gates ? gates[row] + first : nullptr;
    return [=](float total, int column) {
      float result = total * softmax.old_share / softmax.sum;
      return own_gates ? result * sigmoid(own_gates[column]) : result;
    };
  }
};

// The tokens that a row's spans cover, as a sequence of their own: the TOP_K chosen blocks of four, then the unfinished
// block. With a WINDOW they start with the span in which the window does, so that rows can share spans.
template <int TOP_K, int WINDOW = 0>
struct Seen {
  int pruned, last;

  DEVICE Seen(int position)
      : pruned(TOP_K    ? 4 * max((position + 1) / 4 - TOP_K, 0)
               : WINDOW ? max(position + 1 - WINDOW, 0) / SPAN * SPAN
                        : 0),
        last(position - pruned) {}

  DEVICE int position(int index, const int* chosen) const {
    return pruned && index < 4 * TOP_K ? 4 * chosen[index / 4] + index % 4 : index + pruned;
  }
};

// The keys and values in a row's window. This step's lie by row, without gaps, and each row's values follow its keys.
// The older ones lie likewise in a ring, by position.
template <int LENGTH>
struct Window {
  const half *keys, *ring;
  int first, first_row;

  DEVICE Window(View<half> fresh_keys, View<half> rings, const Rows& rows, int row) {
    if constexpr (LENGTH > 0) {
      keys = fresh_keys.data, ring = rings[rows.slots(row)];
      first = rows.firsts(row), first_row = row - (rows.positions(row) - first);
    }
  }

  // `fresh` is this step's keys, or its values.
  DEVICE const half* at(View<half> fresh, int position) const {
    if (position >= first) return fresh[first_row + position - first];
    return ring + position % LENGTH * int(fresh.stride / 2) + (fresh.data - keys);
  }
};
