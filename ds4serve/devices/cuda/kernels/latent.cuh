// The two kinds of latent attention, and what their kernels share.
#pragma once
#include "rope.cuh"
#include "span.cuh"

// DeepSeek V4's. RATIO is 0 without compressed rows, and TOP_K is 0 if all of them are seen. With a BLOCK, one more
// span holds the block's later rows.
template <int WIDTH, int HEADS, int PAIRS, int WINDOW, int RATIO, int PER_PAGE, int TOP_K, int BLOCK>
struct Latent {
  static constexpr int width = WIDTH, heads = HEADS;
  static constexpr bool norms_queries = true;

  View<float> queries, frequencies, sinks;
  View<half> fresh, window, compressed;
  View<int> chosen;
  View<float> partials;  // [rows][spans, heads, WIDTH + 4]: a span's result, then its largest score and its sum
  View<half> out;
  Rows rows;
  float epsilon;

  DEVICE Rope<PAIRS> rope(int position) const { return {position, frequencies}; }
  DEVICE float sink(int head) const { return sinks.data[head]; }
  DEVICE float score_scale() const { return 1 / sqrtf(WIDTH); }

  DEVICE int compressed_rows(int position) const {
    int all = RATIO ? (position + 1) / (RATIO ? RATIO : 1) : 0;
    return TOP_K ? min(all, TOP_K) : all;
  }

  DEVICE int spans(int position) const { return WINDOW / SPAN + divide_up(BLOCK + compressed_rows(position), SPAN); }

  // The i-th row that a token sees, or null.
  DEVICE const half* seen(int row, int position, int first, int slot, int i) const {
    if (i < WINDOW) {
      int age = WINDOW - 1 - i, member = position - age;
      return member < 0 ? nullptr : member >= first ? fresh[row - age] : window[slot] + member % WINDOW * WIDTH;
    }
    if (int ahead = i - WINDOW + 1; BLOCK) return position + ahead < first + BLOCK ? fresh[row + ahead] : nullptr;
    if ((i -= WINDOW) >= compressed_rows(position)) return nullptr;
    int index = TOP_K ? chosen[row][i] : i;
    return index < 0 ? nullptr : cached<PER_PAGE, WIDTH>(compressed, rows.page_table[slot], index);
  }
};

// MLA without RoPE, over a latent for each token that `Seen` gives.
template <int WIDTH, int HEADS, int PAGE, int TOP_K>
struct Mla {
  static constexpr int width = WIDTH, heads = HEADS;
  static constexpr bool norms_queries = false;

  View<float> queries;
  View<half> latents;
  View<int> chosen;
  View<float> partials;
  View<half> out;
  Rows rows;
  float scale;

  DEVICE Rope<0> rope(int) const { return {}; }
  DEVICE float sink(int) const { return -INFINITE; }
  DEVICE float score_scale() const { return scale; }
  DEVICE int spans(int position) const { return divide_up(Seen<TOP_K>(position).last + 1, SPAN); }

  DEVICE const half* seen(int row, int position, int, int slot, int i) const {
    Seen<TOP_K> all(position);
    return i > all.last ? nullptr : cached<PAGE, WIDTH>(latents, rows.page_table[slot], all.position(i, chosen[row]));
  }
};

// Sixteen lanes take one head's softmax over a span, with four scores each. A row without an address isn't seen.
DEVICE void weigh_four(Four v, float scale, const half* const* addresses, half* weights, float2& softmax) {
#pragma unroll
  for (int j = 0; j < 4; j++) v[j] = addresses[j] ? v[j] * scale : -INFINITE;
  float largest = across_lanes<16>(fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3])), Max{});
#pragma unroll
  for (int j = 0; j < 4; j++) v[j] = weight_of(v[j], largest);
  float sum = across_lanes<16>(v[0] + v[1] + v[2] + v[3], Sum{});
  *(uint2*)weights = v.fp16();
  if (lane() % 16 == 0) softmax = make_float2(largest, sum);
}

// What makes a head's result of its sums.
DEVICE float with_sink(Softmax softmax, float sink) {
  softmax.merge(sink, 1);
  return softmax.old_share / softmax.sum;
}
