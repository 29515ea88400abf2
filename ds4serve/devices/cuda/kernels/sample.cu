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

// Calls visit(z[token], token) for the thread's tokens, with many loads in flight.
template <int VOCABULARY, class Visit>
DEVICE void each_token(const float* z, Visit visit) {
#pragma unroll 1
  for (int first = threadIdx.x; first < VOCABULARY; first += 16 * 1024) {
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; i++) values[i] = z[min(first + 1024 * i, VOCABULARY - 1)];
#pragma unroll
    for (int i = 0; i < 16; i++)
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

// `own` is the best of the thread's tokens.
template <int VOCABULARY>
DEVICE int draw_token(const Draw& draw, const float* z, Ranked own) {
  int top = index_of(across_block<1024>(own, Max{}));
  if (draw.temperature == 0) return top;
  float largest = z[top];
  auto scaled = [&](float v) { return (v - largest) / draw.temperature; };
  unsigned least = 0, own_key = own >> 32;
  auto each_kept = [&](auto visit) {
    if (own_key >= least)
      each_token<VOCABULARY>(z, [&](float v, int token) {
        if (ordered(v) >= least) visit(v, token);
      });
  };
  if (0 < draw.top_k && draw.top_k < VOCABULARY) {
    auto top_k = [&](unsigned) { return unsigned(draw.top_k); };
    // At least k tokens reach the k-th largest of the threads' bests, so most threads need not look again.
    if (draw.top_k <= 1024) least = find_cut([&](auto add) { add(own_key, 1); }, top_k).key;
    least = find_cut([&](auto add) { each_kept([&](float v, int) { add(ordered(v), 1); }); }, top_k).key;
  }
  if (draw.top_p < 1) {
    float mass = 0;
    each_kept([&](float v, int) { mass += expf(scaled(v)); });
    float unit = 0x1p31f / across_block<1024>(mass, Sum{});
    auto masses = [&](auto add) {
      each_kept([&](float v, int) { add(ordered(v), (unsigned)rintf(expf(scaled(v)) * unit)); });
    };
    least = find_cut(masses, [&](unsigned total) { return (unsigned)ceil((double)total * draw.top_p); }).key;
  }
  auto key = scramble(scramble(scramble(draw.seed + GOLDEN) + draw.choice + GOLDEN) + draw.position + GOLDEN);
  Ranked best = 0;
  each_kept([&](float v, int token) { best = Max{}(best, with_noise(scaled(v), draw.min_p, key, token)); });
  best = across_block<1024>(best, Max{});
  return best ? index_of(best) : top;
}

// `adjusted` is scratch for the logits with bias and penalties.
template <int VOCABULARY>
__global__ void __launch_bounds__(1024)
    sample(View<float> all_logits, View<Draw> draws, View<int> last_tokens, View<int> seen, View<float> bias,
           View<float> adjusted, View<Drawn> results) {
  begin();
  const Draw draw = draws(blockIdx.x);
  if (draw.slot < 0) return;
  Drawn& drawn = results(blockIdx.x);
  const float* logits = all_logits[blockIdx.x];

  bool broken = false;
  Ranked own = 0;
  each_token<VOCABULARY>(
      logits, [&](float z, int token) { broken |= !(fabsf(z) < INFINITE), own = Max{}(own, ranked(z, token)); });
  bool finite = !__syncthreads_or(broken);

  int token = finite ? draw.forced : 0;
  if (token < 0) {
    float* z = draw.adjusted ? adjusted[blockIdx.x] : all_logits[blockIdx.x];
    if (draw.adjusted) {
      for (int i = threadIdx.x; i < VOCABULARY; i += 1024) {
        float v = logits[i] + bias[draw.slot][i];
        int times = seen[draw.slot][i];
        if (times) v = v > 0 ? v / draw.repetition_penalty : v * draw.repetition_penalty;
        z[i] = times > 1 ? v - (draw.presence_penalty + times / 2 * draw.frequency_penalty) : v;
      }
      __syncthreads();
    }
    token = draw_token<VOCABULARY>(draw, z, draw.adjusted ? own_best<VOCABULARY>(z) : own);
  }
  if (threadIdx.x == 0) {
    drawn.token = token, drawn.finite = finite;
    if (draw.forced < 0) last_tokens(draw.slot) = token;
    if (draw.forced < 0 && draw.adjusted && finite) seen[draw.slot][token] += 2;
  }

  if (!finite || draw.top_logprobs < 0) return;
  Ranked best = across_block<1024>(own, Max{});
  float largest = logits[index_of(best)], mass = 0;
  each_token<VOCABULARY>(logits, [&](float z, int) { mass += expf(z - largest); });
  float log_mass = logf(across_block<1024>(mass, Sum{}));
  if (threadIdx.x == 0) drawn.logprob = logits[token] - largest - log_mass;
  for (int rank = 0; rank < min(draw.top_logprobs, VOCABULARY); rank++) {
    if (rank) best = across_block<1024>(own = own == best ? own_best<VOCABULARY>(logits, best) : own, Max{});
    if (threadIdx.x == 0)
      drawn.top_tokens[rank] = index_of(best), drawn.top_logprobs[rank] = logits[index_of(best)] - largest - log_mass;
  }
}
