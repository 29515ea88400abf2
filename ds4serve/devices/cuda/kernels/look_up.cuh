// Finding the slots of the experts that a layer has chosen.
#pragma once
#include "jobs.cuh"
#include "reduce.cuh"

// `CacheTable` in `devices/expert_cache.py`, which has the rule. Victims, cursor and filled are those of the layer's
// pool.
struct CacheTable {
  View<float> scores;
  View<int> victims, cursor, uses, counts, slot_of, filled;
  View<int> vacant;  // behind a disk: how many slots failed reads have given back, and then those
};

// Gives the misses their slots. A whole warp runs it, with a victim in each lane, so that it seldom waits for memory.
template <int VICTIMS>
struct Admission {
  const CacheTable& table;
  int slots, vacant, filled, cursor, evictions = 0, loaded = 0;
  int victim, slot;  // the lane's; -1 if it is to be passed over
  float score;

  // Returns the slot that a miss may keep, or -1.
  DEVICE int admit(float own_score) {
    if (vacant) return table.vacant.data[vacant--];
    if (filled < slots) return filled++;
    for (; cursor < VICTIMS; cursor++) {
      if (cursor >= loaded) load();
      auto at_cursor = [&](auto own) { return __shfl_sync(ALL_LANES, own, cursor % 32); };
      if (at_cursor(victim) < 0) break;
      int freed = at_cursor(slot);
      if (freed < 0) continue;
      if (at_cursor(score) >= own_score + 1) break;
      if (lane() == cursor % 32) table.slot_of.data[victim] = -1;
      cursor++, evictions++;
      return freed;
    }
    return -1;
  }

  DEVICE void load() {
    static_assert(VICTIMS % 32 == 0);
    loaded = cursor / 32 * 32 + 32, victim = table.victims.data[loaded - 32 + lane()];
    int number = max(victim, 0), uses = table.uses.data[number];
    slot = table.slot_of.data[number] | -(uses > 0), score = table.scores.data[number];
  }
};

// One block, with at least a thread for each expert. It groups the pairs by expert, in jobs of at most `job_size`.
// Their order within a batch is left to chance, since no result depends on it. If `fetch_ahead` runs, there is a
// `stop` for it, and an expert is staged in the slot of its own index.
template <int EXPERTS, int USED, int VICTIMS>
struct LookUp {
  CacheTable table;
  View<byte> pool, staging;
  Batch hits, misses;  // without a batch for the misses, they join the hits
  View<int> fetch_count;
  View<Fetch> fetches;
  View<int> stop;
  View<Guess> guess;  // if the layer before has made one
  int rows, layer, slots, job_size, turn, fetch_blocks;

  // It awaits the previous kernel, and then calls choices() for the rows' experts.
  template <class Choices>
  DEVICE void run(Choices choices) const {
    __shared__ int uses[EXPERTS], sizes[2][2], hit_count;
    __shared__ int* places[EXPERTS];
    __shared__ byte* addresses[EXPERTS];
    __shared__ unsigned missed[32];
    __shared__ float scores[EXPERTS];
    int expert = threadIdx.x, number = layer * EXPERTS + expert;
    if (expert < EXPERTS) uses[expert] = 0;
    if (expert < 4) sizes[expert / 2][expert % 2] = 0;
    if (expert == 0) hit_count = 0;
    await_previous();
    if (stop && expert == 0) *(volatile int*)stop.data = turn;
    int slot = expert < EXPERTS ? table.slot_of.data[number] : 0, guessed = guess ? guess.data->expert : -1;
    float score = expert < EXPERTS ? table.scores.data[number] : 0;
    Admission<VICTIMS> admission = {table, slots, table.vacant ? table.vacant(0) : 0, table.filled(0), table.cursor(0)};
    View<int> chosen = choices();
    auto each_pair = [&](auto visit) {
      for (int pair = threadIdx.x; pair < rows * USED; pair += blockDim.x)
        if (int choice = chosen[pair / USED][pair % USED]; choice >= 0) visit(pair, choice);
    };
    __syncthreads();
    each_pair([&](int, int choice) { atomicAdd(&uses[choice], 1); });
    __syncthreads();

    int count = expert < EXPERTS ? uses[expert] : 0;
    bool miss = count > 0 && slot < 0;
    auto stop_prefetch = [&] { *(volatile int*)&guess.data->stop = 1; };
    if (expert == guessed && !miss) stop_prefetch();  // a right guess goes on until the fetch can take over
    if (miss) scores[expert] = score;
    unsigned missed_in_warp = __ballot_sync(ALL_LANES, miss);
    if (lane() == 0) missed[warp()] = missed_in_warp;
    if (count > 0) atomicAdd(&table.uses.data[number], count);
    if (count > 0 && !miss) addresses[expert] = pool[slot], atomicAdd(&hit_count, 1);
    if (__syncthreads_or(miss)) {
      if (warp() == 0) {
        int fetched = 0, staged = 0;
        for (int word = 0; word < divide_up(EXPERTS, 32); word++)
          for (unsigned bits = missed[word]; bits; bits &= bits - 1) {
            int newcomer = 32 * word + __ffs(bits) - 1, kept = admission.admit(scores[newcomer]);
            if (lane() > 0) continue;
            if (kept >= 0) table.slot_of.data[layer * EXPERTS + newcomer] = kept;
            addresses[newcomer] = kept >= 0 ? pool[kept] : staging[stop ? newcomer : staged++];
            fetches(fetched++) = {addresses[newcomer], newcomer};
          }
        if (lane() == 0) {
          if (table.vacant) table.vacant(0) = admission.vacant;
          table.filled(0) = admission.filled, table.cursor(0) = admission.cursor, fetch_count(0) = fetched;
          atomicAdd(&table.counts.data[1], fetched), atomicAdd(&table.counts.data[2], admission.evictions);
        }
      }
      __syncthreads();
    } else if (threadIdx.x == 0) {
      fetch_count(0) = 0;
    }

    if (guess && expert == 0) stop_prefetch();

    // An expert's jobs are about equal. The longest come first, so that a GEMM's last blocks end close together.
    int jobs = divide_up(count, job_size), size = job_size;
    if (job_size > 16 && count > 0) size = 16 * divide_up(count, 16 * jobs);
    for (int listed = job_size; listed > 0; listed -= 16) {
      if (count > 0 && size == listed) {
        bool apart = miss && misses.sizes;
        int first_job = atomicAdd(&sizes[apart][0], jobs), first = atomicAdd(&sizes[apart][1], count);
        Job* list = apart ? misses.jobs.data : hits.jobs.data;
        for (int j = 0; j < jobs; j++)
          list[first_job + j] = {addresses[expert], first + j * size, min(size, count - j * size)};
        places[expert] = (apart ? misses.pairs.data : hits.pairs.data) + first;
      }
      __syncthreads();
    }
    each_pair([&](int pair, int choice) { places[choice][atomicAdd(&uses[choice], -1) - 1] = pair; });
    if (threadIdx.x > 0) return;
    *(uint4*)hits.sizes.data = make_uint4(sizes[0][0], sizes[0][1], sizes[1][0] ? fetch_blocks : 0, 0);
    if (misses.sizes) *(uint4*)misses.sizes.data = make_uint4(sizes[1][0], sizes[1][1], 0, 0);
    atomicAdd(&table.counts.data[0], hit_count);
  }
};
