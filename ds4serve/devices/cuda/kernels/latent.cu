// Latent attention. A block takes 8 * OCTETS heads of one row. Each warp owns 64 columns of the queries, the cached
// rows and the result, so a cached row is read once, into registers, and serves as both key and value.
#include "latent.cuh"

template <class L>
DEVICE float* partial(const L& p, int row, int span, int head) {
  return p.partials[row] + (span * L::heads + head) * (L::width + 4);
}

// Lets the sink in, rotates eight columns back and stores them.
template <class L, int PAIRS>
DEVICE void finish(const L& p, int row, const Rope<PAIRS>& rope, int head, float sink, int column, Softmax softmax,
                   float (&v)[8]) {
  float factor = with_sink(softmax, sink);
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] *= factor;
  rope.template rotate<L::width, -1>(v, column);
  *(uint4*)operand_at(p.out[row], head * L::width + column) = to_fp16(v);
}

// Block (heads, row, z) takes every gridDim.z-th span. With SPLIT it leaves each one's result for `merge_spans`.
template <class L, int OCTETS, bool SPLIT>
__global__ void __launch_bounds__(L::width / 2, 1) latent_attention(L p) {
  constexpr int WARPS = L::width / 64, THREADS = 32 * WARPS, STRIDE = SPAN + 8;  // the stride avoids bank conflicts
  constexpr int TILES = divide_up(OCTETS, 2), HALVES = OCTETS / TILES;           // of an mma's 16 rows
  __shared__ __align__(16) float scores[WARPS][16][STRIDE];
  __shared__ __align__(16) half shares[16][STRIDE];
  __shared__ float2 softmaxes[16];
  __shared__ float squares[TILES][16][WARPS];
  __shared__ const half* addresses[2][SPAN];
  int row = blockIdx.y, g = lane() / 4, t = lane() % 4, column = 64 * warp() + 8 * t;
  int first_head = blockIdx.x * OCTETS * 8;
  auto head_of = [&](int tile, int q) { return first_head + 16 * tile + 8 * q + g; };
  let_next_start();
  int position = p.rows.positions(row), first = p.rows.firsts(row), slot = p.rows.slots(row), spans = p.spans(position);
  if (SPLIT && blockIdx.z >= max(spans, 1)) return;
  __shared__ float sinks[16 * TILES];
  if (threadIdx.x < 16 * TILES) sinks[threadIdx.x] = p.sink(min(first_head + threadIdx.x, L::heads - 1));
  auto rope = p.rope(position);
  await_previous();
  if (position < 0) return;
  // A block has an SM to itself, so nothing hides its first loads. It asks L2 for the queries of a later one.
  if (int later = row + 72; !SPLIT && warp() == 0 && later < gridDim.y)
    prefetch(p.queries[later] + first_head * L::width, min(16 * TILES, L::heads - first_head) * L::width * 4);
  auto locate = [&](int span, int turn) {
    if (threadIdx.x < SPAN)
      addresses[turn][threadIdx.x] = p.seen(row, position, first, slot, span * SPAN + threadIdx.x);
  };

  constexpr bool EARLY = TILES == 1;  // there are registers to load keys in while the queries are worked on
  SpanRows<2> keys;
  auto load_keys = [&](int turn) {
    keys.load([&](int i) { return addresses[turn][i] ? addresses[turn][i] + 64 * warp() : nullptr; });
  };

  uint4 queries[TILES][2][2] = {};
  {
    Four raw[TILES][2][4];
#pragma unroll
    for (int i = 0; i < OCTETS * 4; i++) {
      float* at = p.queries[row] + min(head_of(i / 8, i / 4 % 2), L::heads - 1) * L::width + column;
      raw[i / 8][i / 4 % 2][i % 4] = four(at + i / 2 % 2 * 32 + i % 2 * 4);
    }
    locate(blockIdx.z, 0);
    if (EARLY) __syncthreads(), load_keys(0);
#pragma unroll
    for (int i = 0; L::norms_queries && i < OCTETS; i++) {
      const Four* v = raw[i / 2][i % 2];
      float sum = across_lanes<4>(v[0].squares() + v[1].squares() + v[2].squares() + v[3].squares(), Sum{});
      if (t == 0) squares[i / 2][i % 2 * 8 + g][warp()] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
      float factor = 1;
      if constexpr (L::norms_queries) {
        float sum = 0;
#pragma unroll
        for (int w = 0; w < WARPS; w++) sum += squares[i / 2][i % 2 * 8 + g][w];
        factor = inverse_rms(sum, L::width, p.epsilon);
      }
#pragma unroll
      for (int c = 0; c < 2; c++) {
        float v[8];
#pragma unroll
        for (int j = 0; j < 8; j++) v[j] = raw[i / 2][i % 2][2 * c + j / 4][j % 4] * factor;
        rope.template rotate<L::width>(v, column + 32 * c);
        queries[i / 2][i % 2][c] = to_fp16(v);
      }
    }
  }

  Softmax softmax[TILES][2];
  float totals[TILES][2][2][8] = {};
  for (int span = blockIdx.z, turn = 0; span < spans; span += gridDim.z, turn ^= 1) {
    if (!EARLY) load_keys(turn);
    locate(span + gridDim.z, turn ^ 1);
    unsigned weights[TILES][2][8] = {};
    float2 of_span[TILES][2];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
      for (int n = 0; n < 8; n++) {
        float part[4] = {};
        keys.score(queries[tile], n, part);
        *(float2*)&scores[warp()][g][8 * n + 2 * t] = make_float2(part[0], part[1]);
        if (HALVES == 2) *(float2*)&scores[warp()][g + 8][8 * n + 2 * t] = make_float2(part[2], part[3]);
      }
      __syncthreads();
      for (int i = threadIdx.x; i < 128 * HALVES; i += THREADS) {  // 16 lanes take a head
        int head = i / 16, at = i % 16 * 4;
        Four v = {};
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
          Four part = four(&scores[w][head][at]);
          v = {v[0] + part[0], v[1] + part[1], v[2] + part[2], v[3] + part[3]};
        }
        weigh_four(v, p.score_scale(), addresses[turn] + at, &shares[head][at], softmaxes[head]);
      }
      __syncthreads();
#pragma unroll
      for (int q = 0; q < HALVES; q++) {
        of_span[tile][q] = softmaxes[g + 8 * q];
#pragma unroll
        for (int n = 0; n < 8; n++) weights[tile][q][n] = *(unsigned*)&shares[g + 8 * q][8 * n + 2 * t];
      }
    }

    keys.make_values();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
      for (int q = 0; q < HALVES; q++) softmax[tile][q].merge(of_span[tile][q].x, of_span[tile][q].y);
#pragma unroll
      for (int c = 0; c < 2; c++) {
        float sums[2][8];
        keys.weigh(weights[tile], c, sums);
#pragma unroll
        for (int q = 0; q < HALVES; q++) {
          const float* v = sums[q];
          if constexpr (!SPLIT) {
#pragma unroll
            for (int j = 0; j < 8; j++) totals[tile][q][c][j] = softmax[tile][q].blend(totals[tile][q][c][j], v[j]);
          } else if (head_of(tile, q) < L::heads) {
            float* at = partial(p, row, span, head_of(tile, q));
            four(at + column + 32 * c) = {v[0], v[1], v[2], v[3]},
                                    four(at + column + 32 * c + 4) = {v[4], v[5], v[6], v[7]};
            if (column + c == 0) *(float2*)(at + L::width) = of_span[tile][q];
          }
        }
      }
    }
    if (EARLY && span + gridDim.z < spans) load_keys(turn ^ 1);
  }

  if constexpr (!SPLIT)
#pragma unroll
    for (int i = 0; i < OCTETS * 2; i++)
      if (int head = head_of(i / 4, i / 2 % 2); head < L::heads)
        finish(p, row, rope, head, sinks[head - first_head], column + i % 2 * 32, softmax[i / 4][i / 2 % 2],
               totals[i / 4][i / 2 % 2][i % 2]);
}

// Block (head, row), and a thread for eight columns.
template <class L>
__global__ void merge_spans(L p) {
  let_next_start();
  int head = blockIdx.x, row = blockIdx.y, column = 8 * threadIdx.x, position = p.rows.positions(row);
  float sink = p.sink(head);
  auto rope = p.rope(position);
  await_previous();
  if (position < 0) return;
  Softmax softmax;
  float totals[8] = {};
  for (int base = 0, spans = p.spans(position); base < spans; base += 10) {  // ten spans' loads are in flight at once
    Four parts[10][2];
    float2 of_span[10];
#pragma unroll
    for (int i = 0; i < 10; i++) {
      float* at = partial(p, row, min(base + i, spans - 1), head);
      parts[i][0] = four(at + column), parts[i][1] = four(at + column + 4), of_span[i] = *(float2*)(at + L::width);
    }
#pragma unroll
    for (int i = 0; i < 10; i++) {
      if (base + i >= spans) break;
      softmax.merge(of_span[i].x, of_span[i].y);
#pragma unroll
      for (int j = 0; j < 8; j++) totals[j] = softmax.blend(totals[j], parts[i][j / 4][j % 4]);
    }
  }
  finish(p, row, rope, head, sink, column, softmax, totals);
}
