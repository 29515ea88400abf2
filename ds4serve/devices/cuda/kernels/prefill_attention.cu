// GQA for long chunks, after FlashAttention 2 (Dao, 2023): a span goes through shared memory once for a block's
// queries. It gives the bits of `attention`, since each span still has its own softmax, and spans are merged in order.
#include "query_block.cuh"

// Values arrive while the keys are scored, and the next keys while those are weighed.
// With a WINDOW, `keys`, `values` and `ring` are as `Window` describes.
template <int GROUP, int DIM, int PAGE, int WINDOW, bool SINKS, int WARPS, int TILES>
__global__ void __launch_bounds__(32 * WARPS, WARPS <= 4 ? 2 : 1)
    prefill_attention(View<float> queries, View<half> keys, View<half> values, View<half> ring, Finish finish,
                      float scale, View<half> out, Rows rows, int count) {
  constexpr int CHUNKS = DIM / 32, PIECES = DIM / 8;
  constexpr int KEY_STRIDE = PIECES | 4, VALUE_STRIDE = PIECES + 1;  // lanes that read together hit different banks
  uint4 *span_keys = (uint4*)dynamic_shared(), *span_values = span_keys + SPAN * KEY_STRIDE;
  QueryBlock<GROUP, DIM, WARPS, TILES> block(count);
  await_previous();

  uint4 held[2 * TILES][CHUNKS];
#pragma unroll
  for (int i = 0; i < 2 * TILES * CHUNKS; i++)
    held[i / CHUNKS][i % CHUNKS] = query_chunk(block.query(queries, i / CHUNKS), i % CHUNKS);

  block.each_run(rows, [&](const Run& run) {
    int last = run.end - 1 + run.offset, warp_last = block.last_of(run, block.warp_first, block.of_warp);
    const int* page_table = rows.page_table[run.slot];
    Window<WINDOW> window(keys, ring, rows, run.start);
    int oldest = WINDOW ? max(run.start + run.offset + 1 - WINDOW, 0) : 0;
    auto copy_span = [&](View<half> cache, uint4* target, int stride, int first) {
      constexpr int AT_ONCE = 32 * WARPS / PIECES, RUN = PAGE < SPAN ? PAGE : SPAN;
      static_assert(RUN % AT_ONCE == 0 && (PAGE % SPAN == 0 || SPAN % PAGE == 0));
      const half* runs[SPAN / RUN];
#pragma unroll
      for (int i = 0; !WINDOW && i < SPAN / RUN; i++)
        runs[i] = cached<PAGE, DIM>(cache, page_table, min(first + i * RUN, last)) + block.kv_head * PAGE * DIM;
#pragma unroll
      for (int i = 0; i < SPAN; i += AT_ONCE) {
        uint4* at = target + (i + threadIdx.x / PIECES) * stride + threadIdx.x % PIECES;
        if (int position = first + i + threadIdx.x / PIECES; position > last || (WINDOW && position < oldest))
          *at = make_uint4(0, 0, 0, 0);
        else if constexpr (WINDOW > 0)
          copy_async(at, window.at(cache, position) + block.kv_head * DIM + threadIdx.x % PIECES * 8);
        else
          copy_async(at, runs[i / RUN] + i % RUN * DIM + 8 * threadIdx.x);
      }
      commit_copies();
    };

    Softmax softmax[2 * TILES];
    float totals[TILES][DIM / 8][4] = {};
    copy_span(keys, span_keys, KEY_STRIDE, oldest / SPAN * SPAN);
#pragma unroll 1
    for (int first = oldest / SPAN * SPAN; first <= last; first += SPAN) {
      await_copies<0>();
      __syncthreads();
      copy_span(values, span_values, VALUE_STRIDE, first);
      float scores[TILES][8][4] = {};
      if (first <= warp_last) {
#pragma unroll
        for (int c = 0; c < CHUNKS; c++) {
#pragma unroll
          for (int n = 0; n < 8; n++) {
            uint4 key = span_keys[(8 * n + lane() / 4) * KEY_STRIDE + 4 * c + lane() % 4];
#pragma unroll
            for (int t = 0; t < TILES; t++) multiply(scores[t][n], held[2 * t][c], held[2 * t + 1][c], key);
          }
        }
      }
      await_copies<0>();
      __syncthreads();
      if (first + SPAN <= last) copy_span(keys, span_keys, KEY_STRIDE, first + SPAN);
      if (first > warp_last) continue;

      unsigned weights[2 * TILES][8];
      block.template weigh<WINDOW>(run, first, scale, scores, weights, softmax);
#pragma unroll
      for (int piece = 0; piece < PIECES; piece += 2) {
        float sums[TILES][2][4] = {};
#pragma unroll
        for (int n = 0; n < 8; n += 2) {
          uint4 v = load_transposed(span_values + (8 * n + lane() % 16) * VALUE_STRIDE + piece + lane() / 16);
#pragma unroll
          for (int t = 0; t < TILES; t++) {
            const unsigned *low = weights[2 * t] + n, *high = weights[2 * t + 1] + n;
            mma(sums[t][0], low[0], high[0], low[1], high[1], v.x, v.y);
            mma(sums[t][1], low[0], high[0], low[1], high[1], v.z, v.w);
          }
        }
#pragma unroll
        for (int i = 0; i < 8 * TILES; i++) {
          float& total = totals[i / 8][piece + i / 4 % 2][i % 4];
          total = softmax[i / 8 * 2 + i / 2 % 2].blend(total, sums[i / 8][i / 4 % 2][i % 4]);
        }
      }
    }
    block.store(run, {SINKS ? finish.sinks : View<float>{}, finish.gates}, softmax, totals, out);
  });
}
