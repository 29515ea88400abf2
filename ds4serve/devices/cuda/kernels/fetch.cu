// Reads weights from pinned RAM. Whole rows cross the link into shared memory in long, aligned reads, and are
// packed or dequantized from there.
#include "jobs.cuh"
#include "prefetch.cuh"

template <class T, int STAGES, int STAGE_BYTES>
__global__ void __launch_bounds__(512) pack_matrix(View<byte> source, View<byte> target) {
  await_previous();
  move<STAGES, STAGE_BYTES>(1, [&](int) { return T{source.data, target.data}; });
}

// Before a long chunk's router has run, stages the experts that aren't resident, best score first, until the look-up
// sets `stop` to this turn. Each block marks the experts of which it has moved its share.
template <class E, int STAGES, int STAGE_BYTES, int EXPERTS>
__global__ void __launch_bounds__(512, 2) fetch_ahead(E experts, View<float> scores, View<int> slot_of,
                                                      View<byte> staging, View<int> stop, View<int> marks, int turn) {
  __shared__ float ranks[EXPERTS];
  __shared__ long long homes[EXPERTS];
  __shared__ short order[EXPERTS];
  await_previous();
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
    homes[e] = experts.home(e);
    ranks[e] = slot_of.data[e] < 0 && homes[e] ? fmaxf(scores.data[e], 0) : -1;
  }
  __syncthreads();
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
    int better = 0;
    for (int other = 0; other < EXPERTS; other++)
      better += ranks[other] > ranks[e] || (ranks[other] == ranks[e] && other < e);
    order[better] = e;
  }
  for (int i = 0; i < EXPERTS; i++) {
    if (__syncthreads_or(threadIdx.x == 0 && *(volatile int*)stop.data == turn) || ranks[order[i]] < 0) return;
    move<STAGES, STAGE_BYTES>(1, [&](int) { return experts.one_at(homes[order[i]], order[i], staging[order[i]]); });
    if (threadIdx.x == 0) marks[order[i]][blockIdx.x] = turn;
  }
}

// Fetches a layer's misses, apart from what `fetch_ahead` has staged in this turn, if there are marks. The first
// `link_blocks` read from RAM, and any others pack what was prefetched.
template <class E, int STAGES, int STAGE_BYTES, int EXPERTS>
__global__ void __launch_bounds__(512, 2)
    fetch_experts(E experts, View<int> count, View<Fetch> fetches, View<byte> staging, View<int> marks, int turn,
                  Prefetch prefetch, int link_blocks) {
  __shared__ byte* slots[EXPERTS];
  __shared__ short order[EXPERTS + 1];  // the first place is kept for a right guess
  __shared__ int first, end;
  if (threadIdx.x == 0) first = end = 1;
  begin();
  int misses = count(0), guessed = prefetch.guess ? prefetch.guess.data->expert : -1;
  int arrived = prefetch.guess ? prefetch.guess.data->arrived : 0;
  __syncthreads();
  for (int i = threadIdx.x; i < misses; i += blockDim.x) {
    auto [slot, expert] = fetches(i);
    if (marks && slot == staging[expert] && marks[expert][blockIdx.x] == turn) continue;
    order[expert == guessed ? first = 0 : atomicAdd(&end, 1)] = expert, slots[expert] = slot;
  }
  __syncthreads();
  if (prefetch.guess && blockIdx.x + threadIdx.x == 0) prefetch.settle(guessed, first == 0, arrived > 0);
  using Copy = Spare<typename E::One>;
  auto weights = [&](int i) {
    auto file = experts.one(order[first + i], slots[order[first + i]]);
    return blockIdx.x < link_blocks ? file : Copy::copy(file, prefetch.spare.data);
  };
  int prefetched = 0;
  if (first == 0)
    prefetched = Copy::first_missing(Copy::copy(experts.one(guessed, nullptr), prefetch.spare.data),
                                     prefetch.spare.data + arrived);
  Share of_link = {int(blockIdx.x), link_blocks, E::One::pieces, prefetched};
  Share of_copy = {int(blockIdx.x) - link_blocks, int(gridDim.x) - link_blocks, prefetched};
  bool on_link = blockIdx.x < link_blocks;
  move<STAGES, STAGE_BYTES>(on_link ? end - first : 1, weights, on_link ? of_link : of_copy);
}

// A block for each token. A row of `out` takes PER_ROW tokens, or COPIES of one.
template <int TYPE, int WIDTH, int COPIES, int PER_ROW, bool OPERAND>
__global__ void __launch_bounds__(256)
    embed(View<byte> table, View<byte> codebook, View<int> tokens, View<byte> out, float scale) {
  constexpr int bytes = row_bytes<TYPE, WIDTH>();
  begin();
  FileRows piece = {table.data + (long long)tokens(blockIdx.x) * bytes, bytes};
  piece.start_copy(dynamic_shared());
  commit_copies();
  await_copies<0>();
  __syncthreads();
  const byte* row = dynamic_shared() + piece.lead();
  byte* target = out[blockIdx.x / PER_ROW];
  for (int group = threadIdx.x; group < divide_up(WIDTH, 32); group += blockDim.x) {  // a float row's last may be short
    float v[32];
    dequantize<TYPE>(row, group, codebook.data, v);
    for (int copy = 0; copy < COPIES; copy++)
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        if (WIDTH % 32 && 32 * group + i >= WIDTH) break;
        int column = (blockIdx.x % PER_ROW + copy) * WIDTH + 32 * group + i;
        Four scaled = {scale * v[i], scale * v[i + 1], scale * v[i + 2], scale * v[i + 3]};
        OPERAND ? store_operand((half*)target, column, scaled) : void(four((float*)target + column) = scaled);
      }
  }
}
