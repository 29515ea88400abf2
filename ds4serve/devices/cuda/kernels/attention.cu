// Grouped-query attention (GQA) over paged keys and values.
#include "norm.cuh"
#include "rope.cuh"
#include "span.cuh"

// Block (row, 1,024 columns). A thread holds four numbers.
template <int HEADS, int KV_HEADS, int DIM, int PAIRS, int PAGE, bool SPLIT>
__global__ void __launch_bounds__(256) rope_store(View<float> qkv, View<float> frequencies, HeadNorm query_norm,
                                                  HeadNorm key_norm, View<half> keys, View<half> values, Rows rows) {
  let_next_start();
  int row = blockIdx.x, position = rows.positions(row), slot = rows.slots(row);
  int column = 1024 * blockIdx.y + 4 * threadIdx.x, kv_head = column / DIM - HEADS, within = column % DIM;
  float* weights = kv_head < 0 ? query_norm.weight.data : key_norm.weight.data;
  float epsilon = kv_head < 0 ? query_norm.epsilon : key_norm.epsilon;
  Four weight = weights ? four(weights + within) : Four{};
  Rope<PAIRS> rope(position, frequencies);
  await_previous();
  if (position < 0) return;

  half* entry = cached<PAGE, DIM>(kv_head < KV_HEADS ? keys : values, rows.page_table[slot], position);
  Four v = kv_head < 2 * KV_HEADS ? four(qkv[row] + column) : Four{};
  uint2 as_value = v.fp16();
  if (query_norm.weight) v = normed_head<DIM>(v, weight, epsilon);
  rope.template rotate_head<DIM, SPLIT>(v, within);
  if (kv_head < 0)
    four(qkv[row] + column) = v;
  else if (kv_head < 2 * KV_HEADS)
    *(uint2*)(entry + kv_head % KV_HEADS * PAGE * DIM + within) = kv_head < KV_HEADS ? v.fp16() : as_value;
}

// The same for a window, whose keys and values go to `fresh`. In decode they also go straight into the ring, over
// those of a token that is out of sight by now.
template <int HEADS, int KV_HEADS, int DIM, int WINDOW>
__global__ void __launch_bounds__(256)
    rope_window(View<float> qkv, View<float> frequencies, View<half> fresh, View<half> ring, Rows rows) {
  constexpr int KV_WIDTH = 2 * KV_HEADS * DIM;
  let_next_start();
  int row = blockIdx.x, position = rows.positions(row), slot = rows.slots(row);
  int column = 1024 * blockIdx.y + 4 * threadIdx.x, at = column - HEADS * DIM;
  Rope<DIM / 2> rope(position, frequencies);
  await_previous();
  if (position < 0) return;
  Four v = at < KV_WIDTH ? four(qkv[row] + column) : Four{};
  uint2 as_value = v.fp16();
  rope.rotate_split(v, column % DIM);
  if (at < 0) {
    four(qkv[row] + column) = v;
  } else if (at < KV_WIDTH) {
    uint2 entry = *(uint2*)(fresh[row] + at) = at < KV_WIDTH / 2 ? v.fp16() : as_value;
    if (ring) *(uint2*)(ring[slot] + position % WINDOW * KV_WIDTH + at) = entry;
  }
}

// A block takes up to 16 queries: ROWS rows of HEADS heads, out of the GROUP that share a KV head. In each round its
// warps take a span each, and then all threads merge those. With SPREAD, a row that needs several rounds shares them
// among the grid's depth, and leaves the merging to `merge_rounds`. A warp has registers for 128 columns of a span, so
// it takes a wider head in passes, and keeps the queries in shared memory.
// With a WINDOW, `keys`, `values` and `ring` are as `Window` describes, and PAGE is 1.
template <int GROUP, int HEADS, int ROWS, int DIM, int PAGE, int TOP_K, int WINDOW, int WARPS, bool SPREAD>
__global__ void __launch_bounds__(32 * WARPS)
    attention(View<float> queries, View<half> keys, View<half> values, View<half> ring, Finish finish, View<int> chosen,
              float scale, View<half> out, View<float> of_spans, Rows rows, int count) {
  constexpr int PASSES = divide_up(DIM, 128), CHUNKS = DIM / 32 / PASSES, QUERIES = ROWS * HEADS;
  constexpr int FOURS = QUERIES * DIM / 4, OWN = divide_up(FOURS, 32 * WARPS);
  static_assert((TOP_K + WINDOW == 0 || ROWS == 1) && !(WINDOW && SPREAD));
  auto partials = (Four(*)[FOURS])dynamic_shared();
  __shared__ uint4 wide_queries[PASSES > 1 ? 2 * DIM / 32 : 1][32];
  __shared__ float2 softmaxes[WARPS][QUERIES];
  int first_row = (gridDim.x - 1 - blockIdx.x) * ROWS, end_row = min(first_row + ROWS, count);  // the longest first
  int first_head = blockIdx.y * HEADS, head_offset = first_head / GROUP * PAGE * DIM;
  begin();
  if (SPREAD && Seen<TOP_K>(rows.positions(first_row)).last < int(blockIdx.z) * WARPS * SPAN) return;

  auto load_query = [&](int q, int chunk) {
    int query = lane() / 4 + 8 * q, row = min(first_row + query / HEADS, end_row - 1);
    return query_chunk(queries[row] + (first_head + query % HEADS) * DIM, chunk);
  };
  uint4 own_queries[2][CHUNKS];
  if constexpr (PASSES > 1) {
#pragma unroll
    for (int i = 0; i < 2 * DIM / 32; i += WARPS)
      wide_queries[i + warp()][lane()] = load_query(warp() % 2, (i + warp()) / 2);
    __syncthreads();
  } else {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; i++) own_queries[i / CHUNKS][i % CHUNKS] = load_query(i / CHUNKS, i % CHUNKS);
  }

  for (int start = first_row, end; start < end_row; start = end) {  // the rows of one sequence at a time
    Seen<TOP_K, WINDOW> seen(rows.positions(start));
    int slot = rows.slots(start), last = seen.last, start_position = last;
    for (end = start + 1; end < end_row && last >= 0 && rows.slots(end) == slot && rows.positions(end) == last + 1;)
      end++, last++;
    auto position_of = [&](int query) {
      int row = first_row + query / HEADS;
      return start <= row && row < end ? start_position + row - start : -1;
    };
    Window<WINDOW> window(keys, ring, rows, start);
    auto rows_of = [&](View<half> cache, int span, int pass) {
      return [=](int i) -> const half* {
        if (span * SPAN + i > last || (WINDOW && span * SPAN + i <= last - WINDOW)) return nullptr;
        int position = seen.position(span * SPAN + i, chosen[start]);
        if constexpr (WINDOW > 0)
          return window.at(cache, position) + head_offset + 128 * pass;
        else
          return cached<PAGE, DIM>(cache, rows.page_table[slot], position) + head_offset + 128 * pass;
      };
    };

    Softmax softmax[OWN];
    Four totals[OWN] = {};
    int spans = divide_up(last + 1, SPAN);
    bool merges = !SPREAD || spans <= WARPS;
    for (int first_span = SPREAD ? blockIdx.z * WARPS : 0; first_span < spans;
         first_span += WARPS * (SPREAD ? gridDim.z : 1)) {
      if (int span = first_span + warp(); span < spans) {
        SpanRows<CHUNKS> span_keys, span_values;
        float scores[8][4] = {};
#pragma unroll 1
        for (int pass = 0; pass < PASSES; pass++) {
          span_keys.load(rows_of(keys, span, pass));
          if (CHUNKS <= 2) span_values.load(rows_of(values, span, 0));  // early, if registers allow
          if constexpr (PASSES == 1) {
#pragma unroll
            for (int n = 0; n < 8; n++) span_keys.score(own_queries, n, scores[n]);
          } else {
#pragma unroll
            for (int i = 0; i < 8 * CHUNKS; i++) {
              auto pair = wide_queries + 2 * (CHUNKS * pass + i / 8);
              multiply(scores[i % 8], pair[0][lane()], pair[1][lane()], span_keys.parts[i % 8][i / 8]);
            }
          }
        }
        if (CHUNKS > 2) span_values.load(rows_of(values, span, 0));

        unsigned weights[2][8];
#pragma unroll
        for (int q = 0; q < 2; q++) {
          int query = lane() / 4 + 8 * q;
          float2 of_span = span_softmax<true, WINDOW>(scores, q, scale, position_of(query) - span * SPAN, weights[q]);
          if (query < QUERIES && lane() % 4 == 0) softmaxes[warp()][query] = of_span;
        }

#pragma unroll 1
        for (int pass = 0; pass < PASSES; pass++) {
          if (pass) span_values.load(rows_of(values, span, pass));
          span_values.make_values();
#pragma unroll
          for (int c = 0; c < CHUNKS; c++) {
            float sums[2][8];
            span_values.weigh(weights, c, sums);
#pragma unroll
            for (int i = 0; i < 4; i++) {
              int query = lane() / 4 + i / 2 * 8, at = query * DIM / 4 + 32 * pass + 8 * c + lane() % 4 * 2 + i % 2;
              const float* v = sums[i / 2] + i % 2 * 4;
              if (query < QUERIES) partials[warp()][at] = {v[0], v[1], v[2], v[3]};
            }
          }
        }
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < OWN; i++)
        if (int at = i * 32 * WARPS + threadIdx.x; at < FOURS)
          for (int w = 0; w < min(WARPS, spans - first_span); w++) {
            float2 of_span = softmaxes[w][at * 4 / DIM];
            if (!merges) {
              float* target =
                  span_result<DIM>(of_spans[first_row], first_span + w, gridDim.y * HEADS, first_head + at * 4 / DIM);
              four(target + at * 4 % DIM) = partials[w][at];
              if (at * 4 % DIM == 0) *(float2*)(target + DIM) = of_span;
              continue;
            }
            softmax[i].merge(of_span.x, of_span.y);
#pragma unroll
            for (int j = 0; j < 4; j++) totals[i][j] = softmax[i].blend(totals[i][j], partials[w][at][j]);
          }
      __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < OWN; i++) {
      int at = i * 32 * WARPS + threadIdx.x, query = at * 4 / DIM;
      if (!merges || at >= FOURS || position_of(query) < 0) continue;
      int row = first_row + query / HEADS, head = first_head + query % HEADS, column = head * DIM + at * 4 % DIM;
      auto finished = finish.of(softmax[i], head, row, column);
#pragma unroll
      for (int j = 0; j < 4; j++) totals[i][j] = finished(totals[i][j], j);
      store_operand(out[row], column, totals[i]);
    }
  }
}

// Block (head, row), with a thread for each number. A row of no more than MERGED spans is finished already.
template <int DIM, int TOP_K, int MERGED>
__global__ void __launch_bounds__(DIM) merge_rounds(View<float> of_spans, Finish finish, View<half> out, Rows rows) {
  let_next_start();
  int head = blockIdx.x, row = blockIdx.y, spans = divide_up(Seen<TOP_K>(rows.positions(row)).last + 1, SPAN);
  int column = head * DIM + threadIdx.x;
  await_previous();
  if (spans <= MERGED) return;
  Softmax softmax;
  float total = 0;
  auto merge = [&](auto ahead) {
    constexpr int AHEAD = decltype(ahead)::value;  // spans whose loads are in flight at once
    for (int first = 0; first < spans; first += AHEAD) {
      float sums[AHEAD];
      float2 softmaxes[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        float* result = span_result<DIM>(of_spans[row], min(first + i, spans - 1), gridDim.x, head);
        sums[i] = result[threadIdx.x], softmaxes[i] = *(float2*)(result + DIM);
      }
#pragma unroll
      for (int i = 0; i < AHEAD; i++)
        if (first + i < spans) softmax.merge(softmaxes[i].x, softmaxes[i].y), total = softmax.blend(total, sums[i]);
    }
  };
  spans <= 6 ? merge(Constant<6>{}) : merge(Constant<32>{});
  *operand_at(out[row], column) = make_pair(finish.of(softmax, head, row, column)(total, 0), 0);
}
