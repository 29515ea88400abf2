// The sampler: a block of 1,024 threads for each row. `Ops.sample` has the rule.
#include "select.cuh"

constexpr int TOP_LOGPROBS = 20;

// DRAW and DRAWN in `devices/arguments.py`.
struct Draw {
  unsigned long long seed;
  int choice, position, slot, forced, top_logprobs, adjusted;
  float temperature;
  int top_k;
  float top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  int unused;
};

struct Drawn {
  int token, finite;
  float logprob;
  int unused, top_tokens[TOP_LOGPROBS];
  float top_logprobs[TOP_LOGPROBS];
};

constexpr unsigned long long GOLDEN = 0x9e3779b97f4a7c15;

DEVICE unsigned long long scramble(unsigned long long x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A token's rank with its noise, or none. Few tokens get this far, so it is kept out of the unrolled loop.
__device__ __noinline__ Ranked with_noise(float w, float min_p, unsigned long long key, int token) {
  if (w < -20 || expf(w) < min_p) return 0;  // the noise lies between -2.9 and 16.7, so less can't win
  float uniform = ((unsigned)(scramble(key + GOLDEN * token) >> 41) + 0.5f) * 0x1p-23f;
  return ranked(w - logf(-logf(uniform)), token);
}

// Calls visit(value(token), token) for the thread's tokens, with many loads in flight.
template <int VOCABULARY, class Value, class Visit>
DEVICE void each_token(Value value, Visit visit) {
#pragma unroll 1
  for (int first = threadIdx.x; first < VOCABULARY; first += 16 * 1024) {
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; i++) values[i] = value(min(first + 1024 * i, VOCABULARY - 1));
#pragma unroll
    for (int i = 0; i < 16; i++)
      if (first + 1024 * i < VOCABULARY) visit(values[i], first + 1024 * i);
  }
}

// The best token that ranks below `bound`.
template <int VOCABULARY, class Value>
DEVICE Ranked best_below(Value value, Ranked bound = ~0ull) {
  Ranked best = 0;
  each_token<VOCABULARY>(value, [&](float z, int token) {
    if (Ranked own = ranked(z, token); own < bound && own > best) best = own;
  });
  return across_block<1024>(best, Max{});
}

template <int VOCABULARY>
DEVICE int draw_token(const Draw& draw, const float* z, int top) {
  if (draw.temperature == 0) return top;
  auto value = [&](int token) { return z[token]; };
  float largest = z[top];
  auto scaled = [&](float v) { return (v - largest) / draw.temperature; };
  unsigned least = 0;
  if (0 < draw.top_k && draw.top_k < VOCABULARY) {
    auto counts = [&](auto add) { each_token<VOCABULARY>(value, [&](float v, int) { add(ordered(v), 1); }); };
    least = find_cut(counts, [&](unsigned) { return unsigned(draw.top_k); }).key;
  }
  if (draw.top_p < 1) {
    float mass = 0;
    each_token<VOCABULARY>(value, [&](float v, int) { mass += ordered(v) >= least ? expf(scaled(v)) : 0; });
    float unit = 0x1p31f / across_block<1024>(mass, Sum{});
    auto masses = [&](auto add) {
      each_token<VOCABULARY>(value, [&](float v, int) {
        if (ordered(v) >= least) add(ordered(v), (unsigned)rintf(expf(scaled(v)) * unit));
      });
    };
    least = find_cut(masses, [&](unsigned total) { return (unsigned)ceil((double)total * draw.top_p); }).key;
  }
  auto key = scramble(scramble(scramble(draw.seed + GOLDEN) + draw.choice + GOLDEN) + draw.position + GOLDEN);
  Ranked best = 0;
  each_token<VOCABULARY>(value, [&](float v, int token) {
    if (ordered(v) >= least) best = Max{}(best, with_noise(scaled(v), draw.min_p, key, token));
  });
  best = across_block<1024>(best, Max{});
  return best ? index_of(best) : top;
}

// `adjusted` is scratch for the logits with bias and penalties.
template <int VOCABULARY>
__global__ void __launch_bounds__(1024) sample(View<float> all_logits, View<Draw> draws, View<int> last_tokens, View<int> seen,
                                               View<float> bias, View<float> adjusted, View<Drawn> results) {
  begin();
  const Draw draw = draws(blockIdx.x);
  if (draw.slot < 0) return;
  Drawn& drawn = results(blockIdx.x);
  const float* logits = all_logits[blockIdx.x];
  auto logit = [&](int token) { return logits[token]; };

  bool broken = false;
  Ranked best = 0;
  each_token<VOCABULARY>(logit, [&](float z, int token) {
    broken |= !(fabsf(z) < INFINITE), best = Max{}(best, ranked(z, token));
  });
  best = across_block<1024>(best, Max{});
  bool finite = !__syncthreads_or(broken);

  int token = finite ? draw.forced : 0;
  if (token < 0) {
    const float* z = logits;
    Ranked top = best;
    if (draw.adjusted) {
      float* own = adjusted[blockIdx.x];
      for (int i = threadIdx.x; i < VOCABULARY; i += 1024) {
        float v = logits[i] + bias[draw.slot][i];
        int times = seen[draw.slot][i];
        if (times) v = v > 0 ? v / draw.repetition_penalty : v * draw.repetition_penalty;
        own[i] = times > 1 ? v - (draw.presence_penalty + times / 2 * draw.frequency_penalty) : v;
      }
      __syncthreads();
      z = own, top = best_below<VOCABULARY>([&](int i) { return own[i]; });
    }
    token = draw_token<VOCABULARY>(draw, z, index_of(top));
  }
  if (threadIdx.x == 0) {
    drawn.token = token, drawn.finite = finite;
    if (draw.forced < 0) last_tokens(draw.slot) = token;
    if (draw.forced < 0 && draw.adjusted && finite) seen[draw.slot][token] += 2;
  }

  if (!finite || draw.top_logprobs < 0) return;
  float largest = logits[index_of(best)], mass = 0;
  each_token<VOCABULARY>(logit, [&](float z, int) { mass += expf(z - largest); });
  float log_mass = logf(across_block<1024>(mass, Sum{}));
  if (threadIdx.x == 0) drawn.logprob = logits[token] - largest - log_mass;
  for (int rank = 0; rank < min(draw.top_logprobs, VOCABULARY); rank++) {
    if (rank) best = best_below<VOCABULARY>(logit, best);
    if (threadIdx.x == 0)
      drawn.top_tokens[rank] = index_of(best), drawn.top_logprobs[rank] = logits[index_of(best)] - largest - log_mass;
  }
}
