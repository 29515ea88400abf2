// GQA for a few rows, where the time goes in waiting and not in reading. It gives the bits of
// `rope_store` followed by `attention`, and leaves each span's result for `merge_rounds`.
#include "norm.cuh"
#include "rope.cuh"
#include "span.cuh"

// Block (row, HEADS of the GROUP that share a KV head, z) takes every gridDim.z-th span. A warp scores some of a span's
// keys, and weighs 32 columns of its values. The first span is in registers before the previous kernel ends, so no
// earlier kernel of the step may write to this cache. With STORED it is `attention` alone, and waits before it loads.
template <int GROUP, int HEADS, int DIM, int PAGE, bool STORED, int PAIRS = 0, bool SPLIT = false, bool NORMS = false>
__global__ void __launch_bounds__(DIM, 512 / DIM)
    decode_attention(View<float> qkv, View<float> frequencies, HeadNorm query_norm, HeadNorm key_norm, View<half> keys,
                     View<half> values, View<float> of_spans, Rows rows, float scale) {
  constexpr int WARPS = DIM / 32, OCTETS = 8 / WARPS, KEY = HEADS, VALUE = HEADS + 1;
  constexpr int PARTS = STORED ? HEADS : HEADS + 2, PASSES = divide_up(PARTS, 4);
  __shared__ uint4 own[HEADS + 2][DIM / 8 | 4];  // this token's queries, key and value
  __shared__ Four all_scores[8][32];
  let_next_start();
  int row = blockIdx.x, position = rows.positions(row), spans = divide_up(position + 1, SPAN), g = lane() / 4;
  if (int(blockIdx.z) >= spans) return blockIdx.z ? void() : await_previous();
  int heads = gridDim.y * HEADS, first_head = blockIdx.y * HEADS, kv_head = first_head / GROUP;
  const int* page_table = rows.page_table[rows.slots(row)];
  auto entry = [&](View<half> cache, int at) {
    return cached<PAGE, DIM>(cache, page_table, at) + kv_head * PAGE * DIM;
  };

  uint4 span_keys[OCTETS][WARPS];
  SpanRows<1> span_values;
  auto load = [&](int span) {
    auto earlier = [&](View<half> cache, int i) {
      return span * SPAN + i < position + STORED ? entry(cache, span * SPAN + i) : nullptr;
    };
#pragma unroll
    for (int n = 0; n < OCTETS; n++) {
      const uint4* key = (const uint4*)earlier(keys, 8 * (warp() * OCTETS + n) + g);
#pragma unroll
      for (int c = 0; c < WARPS; c++) span_keys[n][c] = key ? key[4 * c + lane() % 4] : make_uint4(0, 0, 0, 0);
    }
    span_values.load([&](int i) {
      const half* value = earlier(values, i);
      return value ? value + 32 * warp() : nullptr;
    });
  };
  if (STORED) await_previous();
  load(blockIdx.z);
  int within = 4 * threadIdx.x % DIM;
  Four query_weight = {}, key_weight = {};
  if (NORMS) query_weight = four(query_norm.weight.data + within), key_weight = four(key_norm.weight.data + within);
  half *new_key = entry(keys, position), *new_value = entry(values, position);
  bool stores = first_head % GROUP == 0 && blockIdx.z == 0;
  Rope<PAIRS> rope(position, frequencies);
  await_previous();

  auto part_of = [](int pass) { return min(4 * pass + int(threadIdx.x) / (DIM / 4), PARTS - 1); };
  Four raw[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    int part = part_of(pass), head = part < KEY ? first_head + part : heads + (part - KEY) * (heads / GROUP) + kv_head;
    raw[pass] = four(qkv[row] + head * DIM + within);
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    int part = part_of(pass);
    Four v = raw[pass];
    if (NORMS) {
      v = normed_head<DIM>(v, part < KEY ? query_weight : key_weight,
                           part < KEY ? query_norm.epsilon : key_norm.epsilon);
      if (DIM > 128) __syncthreads();
    }
    rope.template rotate_head<DIM, SPLIT>(v, within);
    if (4 * pass + threadIdx.x / (DIM / 4) >= PARTS) continue;
    uint2 result = ((uint2*)own[part])[within / 4] = part == VALUE ? raw[pass].fp16() : v.fp16();
    if (stores && part >= KEY) *(uint2*)((part == KEY ? new_key : new_value) + within) = result;
  }

  for (int span = blockIdx.z; span < spans; span += gridDim.z) {
    if (span > blockIdx.z) load(span);
    __syncthreads();
    int last = position - span * SPAN;
    auto piece = [&](int part, int c) { return own[part][4 * c + lane() % 4]; };
    float own_scores[OCTETS][4] = {};
#pragma unroll
    for (int c = 0; c < WARPS; c++) {
      uint4 low = piece(min(g, HEADS - 1), c),
            high = HEADS > 8 ? piece(min(g + 8, HEADS - 1), c) : make_uint4(0, 0, 0, 0);
#pragma unroll
      for (int n = 0; n < OCTETS; n++) {
        if (!STORED && 8 * (warp() * OCTETS + n) + g == last) span_keys[n][c] = piece(KEY, c);
        multiply(own_scores[n], low, high, span_keys[n][c]);
      }
    }
#pragma unroll
    for (int n = 0; n < 8; n++)
      if (!STORED && 8 * n + g == last) span_values.parts[n][0] = piece(VALUE, warp());
    span_values.make_values();
#pragma unroll
    for (int n = 0; n < OCTETS; n++)
      all_scores[warp() * OCTETS + n][lane()] = {own_scores[n][0], own_scores[n][1], own_scores[n][2],
                                                 own_scores[n][3]};
    __syncthreads();

    float scores[8][4], sums[2][8];
#pragma unroll
    for (int n = 0; n < 8; n++) {
      Four v = all_scores[n][lane()];
      scores[n][0] = v[0], scores[n][1] = v[1], scores[n][2] = v[2], scores[n][3] = v[3];
    }
    unsigned weights[2][8] = {};
    float2 softmaxes[2];
#pragma unroll
    for (int q = 0; 8 * q < HEADS; q++) softmaxes[q] = span_softmax<true>(scores, q, scale, last, weights[q]);
    span_values.weigh(weights, 0, sums);
#pragma unroll
    for (int q = 0; 8 * q < HEADS; q++) {
      if (8 * q + g >= HEADS) continue;
      float *result = span_result<DIM>(of_spans[row], span, heads, first_head + 8 * q + g), *v = sums[q];
      int column = 32 * warp() + lane() % 4 * 8;
      four(result + column) = {v[0], v[1], v[2], v[3]}, four(result + column + 4) = {v[4], v[5], v[6], v[7]};
      if (column == 0) *(float2*)(result + DIM) = softmaxes[q];
    }
  }
}
