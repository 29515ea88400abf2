// The sampler; the op `Sample` has the rule. Many blocks survey a row, and then one block decides. That one reads the
// whole row only for log-probabilities or, without a small top_k, for top_p or a winner that min_p rejects.
#include "../../sampler.h"
#include "select.cuh"

// A survey's block takes a part of a row, and each of its warps a group of adjacent tokens.
enum { PART_TOKENS = 2048, PART_THREADS = 256, GROUP_TOKENS = 256, PART_GROUPS = PART_TOKENS / GROUP_TOKENS };

// What a survey found among its tokens. `score` is the winner's w plus noise, where w is measured from `largest`.
struct Part {
  float largest, score;
  int top, winner, broken;
  unsigned keys[PART_GROUPS];  // each group's largest logit, `ordered`
};

constexpr unsigned long long GOLDEN = 0x9e3779b97f4a7c15;

DEVICE unsigned long long scramble(unsigned long long x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

DEVICE unsigned long long key_of(const SampleParams& order) {
  return scramble(scramble(scramble(order.seed + GOLDEN) + order.choice + GOLDEN) + order.position + GOLDEN);
}

DEVICE float value_of(Ranked best) {
  unsigned key = best >> 32;
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// A token's rank with its noise, or none. Few tokens get this far, so it is kept out of the unrolled loop.
__device__ __noinline__ Ranked with_noise(float w, float min_p, unsigned long long key, int token) {
  if (!(w >= -20) || expf(w) < min_p) return 0;  // the noise lies between -2.9 and 16.7, so less can't win
  float uniform = ((unsigned)(scramble(key + GOLDEN * token) >> 41) + 0.5f) * 0x1p-23f;
  return ranked(w - logf(-logf(uniform)), token);
}

// `changed` gets the logits with bias, penalties and mask, where a row has any of them.
template <int VOCABULARY>
__global__ void __launch_bounds__(PART_THREADS)
    survey(View<float> logits, View<SampleParams> params, View<float> changed, View<Part> parts, View<int> seen,
           View<float> bias, View<unsigned> masks, View<int> drafts, View<unsigned> draft_masks) {
  constexpr int OWN = PART_TOKENS / PART_THREADS;
  constexpr float LOWEST = -0x1.fffffep127f;
  begin();
  int row = blockIdx.y;
  const SampleParams order = params(row);
  if (order.slot < 0) return;
  auto token_at = [](int i) {  // past the end, the last token again
    return min(int(blockIdx.x * PART_TOKENS) + GROUP_TOKENS * warp() + 32 * i + lane(), VOCABULARY - 1);
  };
  float z[OWN];
  bool broken = false;
#pragma unroll
  for (int i = 0; i < OWN; i++) z[i] = logits[row][token_at(i)], broken |= !(fabsf(z[i]) < INFINITE);
  int drafted = drafts ? order.drafted : 0;
  if (order.adjusted) {
    int counts[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) counts[i] = seen[order.slot][token_at(i)];
    for (int age = 0; age < drafted; age++) {
      int draft = drafts(row - age);
#pragma unroll
      for (int i = 0; i < OWN; i++) counts[i] += draft == token_at(i) ? 2 : 0;
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      float v = z[i] + bias[order.slot][token_at(i)];
      int times = counts[i];
      if (times) v = v > 0 ? v / order.repetition_penalty : v * order.repetition_penalty;
      z[i] = times > 1 ? v - (order.presence_penalty + times / 2 * order.frequency_penalty) : v;
    }
  }
  if (order.masked) {
    const unsigned* mask = drafted ? draft_masks[row] : masks[order.slot];
#pragma unroll
    for (int i = 0; i < OWN; i++)
      z[i] = mask[token_at(i) / 32] >> token_at(i) % 32 & 1 ? fmaxf(z[i], LOWEST) : -INFINITE;
  }
  Ranked top = 0, winner = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    if (order.adjusted || order.masked) changed[row][token_at(i)] = z[i];
    top = Max{}(top, ranked(z[i], token_at(i)));
  }
  Part& part = parts[row][blockIdx.x];
  if (unsigned key = across_lanes(top, Max{}) >> 32; lane() == 0) part.keys[warp()] = key;
  top = across_block<PART_THREADS>(top, Max{});
  if (order.temperature != 0 && order.forced < 0) {
    auto key = key_of(order);
#pragma unroll
    for (int i = 0; i < OWN; i++)
      winner = Max{}(winner, with_noise((z[i] - value_of(top)) / order.temperature, 0, key, token_at(i)));
    winner = across_block<PART_THREADS>(winner, Max{});
  }
  broken = __syncthreads_or(broken);
  if (threadIdx.x > 0) return;
  part.largest = value_of(top), part.score = value_of(winner);
  part.top = index_of(top), part.winner = index_of(winner), part.broken = broken;
}

// Calls visit(z[token], token) for the thread's tokens, with many loads in flight.
template <int VOCABULARY, class Visit>
DEVICE void each_token(const float* z, Visit visit) {
  constexpr int LOADS = 12;  // more would spill
#pragma unroll 1
  for (int first = threadIdx.x; first < VOCABULARY; first += LOADS * 1024) {
    float values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) values[i] = z[min(first + 1024 * i, VOCABULARY - 1)];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (first + 1024 * i < VOCABULARY) visit(values[i], first + 1024 * i);
  }
}

// The thread's best token that ranks below `bound`.
template <int VOCABULARY>
DEVICE Ranked own_best(const float* z, Ranked bound = ~0ull) {
  Ranked best = 0;
  each_token<VOCABULARY>(z, [&](float v, int token) {
    if (Ranked own = ranked(v, token); own < bound && own > best) best = own;
  });
  return best;
}

// The groups that may hold one of the `top_k` largest logits, in order. At least k tokens reach the k-th largest of the
// groups' keys, which is returned.
template <int GROUPS>
DEVICE unsigned list_groups(const Part* parts, int top_k, short (&list)[GROUPS], unsigned& count) {
  constexpr int OWN = divide_up(GROUPS, 1024);
  unsigned keys[OWN], own = 0, least = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    int group = OWN * threadIdx.x + i;
    keys[i] = group < GROUPS ? parts[group / PART_GROUPS].keys[group % PART_GROUPS] : 0;
  }
  auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (int group = OWN * threadIdx.x + i; group < GROUPS && keys[i] >= least) visit(keys[i], group);
  };
  if (0 < top_k && top_k < GROUPS)
    least = find_cut([&](auto add) { each([&](unsigned key, int) { add(key, 1); }); },
                     [&](unsigned) { return unsigned(top_k); })
                .key;
  each([&](unsigned, int) { own++; });
  own = sum_before(own, count);
  each([&](unsigned, int group) { list[own++] = group; });
  __syncthreads();
  return least;
}

// Each thread brings one `part` of the row, and some the same.
template <int VOCABULARY>
DEVICE int sample_token(const SampleParams& order, const float* z, const Part* parts, const Part& part) {
  Ranked top = across_block<1024>(ranked(part.largest, part.top), Max{});
  float largest = value_of(top);
  if (order.temperature == 0 || !(fabsf(largest) < INFINITE)) return index_of(top);
  auto scaled = [&](float v) { return (v - largest) / order.temperature; };
  Ranked entrant = part.largest > -INFINITE ? ranked(part.score + scaled(part.largest), part.winner) : 0;
  int winner = index_of(across_block<1024>(entrant, Max{}));
  bool has_top_k = 0 < order.top_k && order.top_k < VOCABULARY;
  if (!has_top_k && order.top_p >= 1 && expf(scaled(z[winner])) >= order.min_p) return winner;

  __shared__ short groups[divide_up(VOCABULARY, GROUP_TOKENS)];
  unsigned listed, least = list_groups(parts, order.top_k, groups, listed);
  // After that cut few threads have a token left, and hardly any more than two. They hold those from then on.
  int left = VOCABULARY;
  Ranked held[2] = {};
  auto each_kept = [&](auto visit) {
    auto offer = [&](float v, int token) {
      if (ordered(v) >= least) visit(v, token);
    };
    if (left == 2) offer(value_of(held[1]), index_of(held[1]));
    if (left == 1 || left == 2) offer(value_of(held[0]), index_of(held[0]));
#pragma unroll 1
    for (int at = warp(); left > 2 && at < listed; at += 32) {
      float values[GROUP_TOKENS / 32];
      int first = groups[at] * GROUP_TOKENS + lane();
#pragma unroll
      for (int i = 0; i < GROUP_TOKENS / 32; i++) values[i] = z[min(first + 32 * i, VOCABULARY - 1)];
#pragma unroll
      for (int i = 0; i < GROUP_TOKENS / 32; i++)
        if (first + 32 * i < VOCABULARY) offer(values[i], first + 32 * i);
    }
  };
  if (has_top_k) {
    int count = 0;
    each_kept([&](float v, int token) { held[1] = held[0], held[0] = ranked(v, token), count++; });
    left = count;
    auto top_k = [&](unsigned) { return unsigned(order.top_k); };
    least = find_cut([&](auto add) { each_kept([&](float v, int) { add(ordered(v), 1); }); }, top_k).key;
  }
  if (order.top_p < 1) {
    float mass = 0;
    each_kept([&](float v, int) { mass += expf(scaled(v)); });
    float unit = 0x1p31f / across_block<1024>(mass, Sum{});
    auto masses = [&](auto add) {
      each_kept([&](float v, int) { add(ordered(v), (unsigned)rintf(expf(scaled(v)) * unit)); });
    };
    least = find_cut(masses, [&](unsigned total) { return (unsigned)ceil((double)total * order.top_p); }).key;
  }
  if (ordered(z[winner]) >= least && expf(scaled(z[winner])) >= order.min_p) return winner;
  auto key = key_of(order);
  Ranked best = 0;
  each_kept([&](float v, int token) { best = Max{}(best, with_noise(scaled(v), order.min_p, key, token)); });
  best = across_block<1024>(best, Max{});
  return index_of(best ? best : top);
}

template <int VOCABULARY>
__global__ void __launch_bounds__(1024) sample(View<float> all_logits, View<SampleParams> params, View<float> changed,
                                               View<Part> parts, View<Sampled> results) {
  constexpr int PARTS = divide_up(VOCABULARY, PART_TOKENS);
  static_assert(PARTS <= 1024);
  begin();
  const SampleParams order = params(blockIdx.x);
  if (order.slot < 0) return;
  Sampled& sampled = results(blockIdx.x);
  const float* logits = all_logits[blockIdx.x];
  const Part part = parts[blockIdx.x][threadIdx.x % PARTS];
  bool finite = !__syncthreads_or(part.broken);

  int token = finite ? order.forced : 0;
  const float* z = order.adjusted || order.masked ? changed[blockIdx.x] : logits;
  if (token < 0) token = sample_token<VOCABULARY>(order, z, parts[blockIdx.x], part);
  if (threadIdx.x == 0) sampled.token = token, sampled.finite = finite;

  if (!finite || order.top_logprobs < 0) return;
  Ranked own = own_best<VOCABULARY>(logits), best = across_block<1024>(own, Max{});
  float largest = logits[index_of(best)], mass = 0;
  each_token<VOCABULARY>(logits, [&](float v, int) { mass += expf(v - largest); });
  float log_mass = logf(across_block<1024>(mass, Sum{}));
  if (threadIdx.x == 0) sampled.logprob = logits[token] - largest - log_mass;
  for (int rank = 0; rank < min(order.top_logprobs, VOCABULARY); rank++) {
    if (rank) best = across_block<1024>(own = own == best ? own_best<VOCABULARY>(logits, best) : own, Max{});
    if (threadIdx.x == 0)
      sampled.top_tokens[rank] = index_of(best),
      sampled.top_logprobs[rank] = logits[index_of(best)] - largest - log_mass;
  }
}

// A thread for each row. That of a sequence's first row takes its drafts too.
template <int THREADS>
__global__ void commit(View<SampleParams> params, View<Sampled> sampled, View<int> last_tokens, View<int> seen,
                       View<int> drafts, int rows) {
  begin();
  int first = blockIdx.x * THREADS + threadIdx.x;
  if (first >= rows || params(first).slot < 0 || params(first).forced >= 0 || (drafts && params(first).drafted)) return;
  int slot = params(first).slot, end = first + 1;
  while (drafts && end < rows && params(end).drafted && drafts(end) == sampled(end - 1).token &&
         sampled(end - 1).finite && sampled(end).finite)
    end++;
  for (int row = first; params(first).adjusted && row < end; row++) seen[slot][sampled(row).token] += 2;
  last_tokens(slot) = sampled(end - 1).token, sampled(first).accepted = end - 1 - first;
}
