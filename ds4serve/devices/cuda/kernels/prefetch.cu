// The kernels that guess the next layer's miss and copy it; see `prefetch.cuh`.
#include "prefetch.cuh"
#include "reduce.cuh"

// `chosen` is what the next layer's router makes of this layer's input. Each row votes for those of its choices that
// aren't resident, and more for the better ones. One block, with a thread for each expert.
template <int EXPERTS, int USED, int THREADS>
__global__ void __launch_bounds__(THREADS)
    guess_miss(View<int> chosen, View<int> slot_of, Prefetch prefetch, int rows) {
  __shared__ int votes[THREADS];
  votes[threadIdx.x] = 0;
  begin();
  bool absent = threadIdx.x < EXPERTS && slot_of.data[threadIdx.x] < 0, pays = prefetch.credit(0) >= 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < rows * USED; pair += THREADS)
    if (int expert = chosen[pair / USED][pair % USED]; expert >= 0) atomicAdd(&votes[expert], USED - pair % USED);
  __syncthreads();
  Ranked best =
      across_block<THREADS>(absent && votes[threadIdx.x] ? ranked(votes[threadIdx.x], threadIdx.x) : 0, Max{});
  Guess& guess = *prefetch.guess.data;
  if (threadIdx.x == 0) guess.expert = best ? index_of(best) : -1, guess.arrived = best && pays ? 1 << 30 : 0;
}

// Warps take turns along the expert, until it ends or they are told to stop. Little is in flight at a time, so a wrong
// guess leaves the link within microseconds.
template <class E>
__global__ void __launch_bounds__(512) copy_guess(E experts, Prefetch prefetch) {
  constexpr int LOADS = 4, TURN_BYTES = LOADS * 512, WARPS = 16;
  using Copy = Spare<typename E::One>;
  begin();
  volatile Guess& guess = *prefetch.guess.data;
  if (__shfl_sync(ALL_LANES, guess.arrived, 0) == 0) return;
  auto file = experts.one(guess.expert, nullptr);
  int start = TURN_BYTES * (WARPS * blockIdx.x + warp());
  for (int stop = guess.stop; start < Copy::bytes && !__shfl_sync(ALL_LANES, stop, 0);
       start += TURN_BYTES * WARPS * gridDim.x) {
    uint4 held[LOADS] = {};
    auto offset = [&](int i) { return start + 512 * i + 16 * lane(); };
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (const byte* source = Copy::source(file, offset(i))) held[i] = load_past_l1(source);
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (offset(i) < Copy::bytes) *(uint4*)(prefetch.spare.data + offset(i)) = held[i];
    stop = guess.stop;
  }
  if (lane() == 0) atomicMin((int*)&guess.arrived, start);
}
