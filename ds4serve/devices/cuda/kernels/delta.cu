// The gated delta rule. `delta_step` takes one token of each sequence. Longer pieces go through `delta_prepare`,
// `delta_scan` and `delta_gate`. Both ways call the same functions, so they are bit-identical.
#include "convolve.cuh"

enum { DIM = 128, FIRST = 1, LAST = 2, SAVED = 4, PADDING = 8 };  // the last four mark rows for the scan

// A warp's 8 value columns of one head's state. Lane (g, t) holds columns 2t and 2t + 1, in the key rows 32i + 4g + 0
// to 3. So adjacent lanes read the same part of a key, which shared memory serves twice as fast. In a slot they lie in
// this order, so that loads are coalesced.
template <bool PER_CHANNEL>
struct Columns {
  Four s[2][4] = {};

  DEVICE void load(float* of_warp, bool blank) {
#pragma unroll
    for (int i = 0; i < 8; i++) s[i / 4][i % 4] = blank ? Four{} : four(of_warp + 128 * i + 4 * lane());
  }

  DEVICE void store(float* of_warp) const {
#pragma unroll
    for (int i = 0; i < 8; i++) four(of_warp + 128 * i + 4 * lane()) = s[i / 4][i % 4];
  }

  // The lane's share of S'x.
  DEVICE float dot(int c, const Four (&x)[4]) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i % 2] = fmaf(x[i / 4][i % 4], s[c][i / 4][i % 4], sums[i % 2]);
    return sums[0] + sums[1];
  }

  // A lane's share of one token's key, decays and so on.
  struct Token {
    Four key[4], decays[4];
    float2 values;
    float decay, beta;

    DEVICE Token(float* own_key, float* own_values, float* own_decays, float decay, float beta)
        : values(*(float2*)(own_values + lane() % 4 * 2)), decay(decay), beta(beta) {
      load_share(own_key, key);
      if (PER_CHANNEL) load_share(own_decays, decays);
    }
  };

  static DEVICE void load_share(float* all, Four (&own)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) own[i] = four(all + 32 * i + lane() / 4 * 4);
  }

  // Takes in one token. The decay is applied after S'k, so that its multiplications can hide the wait for the shuffles.
  DEVICE void advance(const Token& token) {
    auto decay = [&](int i) { return PER_CHANNEL ? token.decays[i / 4][i % 4] : token.decay; };
    Four key[4];
#pragma unroll
    for (int i = 0; i < 16; i++) key[i / 4][i % 4] = token.key[i / 4][i % 4] * (PER_CHANNEL ? decay(i) : 1);
    float known[2] = {across_lanes<32, 4>(dot(0, key), Sum{}), across_lanes<32, 4>(dot(1, key), Sum{})};
#pragma unroll
    for (int c = 0; c < 2; c++) {
      float change = token.beta * fmaf(PER_CHANNEL ? -1 : -token.decay, known[c], c ? token.values.y : token.values.x);
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& entry = s[c][i / 4][i % 4];
        entry = fmaf(token.key[i / 4][i % 4], change, entry * decay(i));
      }
    }
  }

  // The lane's share of its two columns' results. The eight shares of a column are to be added as `across_lanes` would.
  DEVICE float2 answer(const Four (&query)[4]) const { return make_float2(dot(0, query), dot(1, query)); }
};

// A part is 128 channels of qkv: a query, key or value head.
template <int KEY_HEADS, int HEADS, bool PER_CHANNEL, bool SIGMOID>
struct Delta {
  static constexpr int key_heads = KEY_HEADS, heads = HEADS, parts = 2 * KEY_HEADS + HEADS, channels = parts * DIM;
  static constexpr bool per_channel = PER_CHANNEL;
  using Filter = Convolution<channels, 1>;

  View<float> qkv, gates, betas, decays;
  Filter filter;
  View<float> rates, bias, weight, state;
  View<half> out;
  View<float> prepared;  // [rows]: the parts; (decay, beta, marks, slot) for each head; with PER_CHANNEL, the decays
  View<float> results;
  Rows rows;
  View<int> saves;
  float epsilon, floor;
  int count, save_count;

  // A head's query, key or value.
  static DEVICE int part_of(int head, int which) { return which * KEY_HEADS + (which < 2 ? head % KEY_HEADS : head); }

  DEVICE float* columns_of(int slot, int head, int first) const { return state[slot] + (head * DIM + first) * DIM; }

  // A whole warp calls it.
  DEVICE Four activate(int part, const Four (&taps)[4], const Four (&inputs)[4]) const {
    Four v = Filter::apply(taps, inputs);
    if (part >= 2 * KEY_HEADS) return v;
    float factor = (part < KEY_HEADS ? 0.08838834764831845f : 1) / sqrtf(across_lanes(v.squares(), Sum{}) + 1e-6f);
    return {v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor};
  }

  DEVICE float decay_of(float x, float bias, float rate) const {
    return expf(floor ? floor * sigmoid(-rate * (x + bias)) : rate * softplus(x + bias));
  }

  DEVICE float decay(int row, int index) const {
    return decay_of(decays[row][index], bias.data[index], rates.data[PER_CHANNEL ? index / DIM : index]);
  }

  // A whole warp calls it, with a head's result.
  DEVICE void finish(int row, int head, Four v, const Four& weights, const Four& own_gates) const {
    float factor = inverse_rms(across_lanes(v.squares(), Sum{}), DIM, epsilon);
#pragma unroll
    for (int i = 0; i < 4; i++)
      v[i] = v[i] * factor * weights[i] * (SIGMOID ? sigmoid(own_gates[i]) : silu(own_gates[i]));
    store_operand(out[row], head * DIM + 4 * lane(), v);
  }
};

// Block (head, row). No other kernel of a step touches this layer's state and ring, so they load early. Heads that
// share a key all convolve it, and the ring has an entry to spare, so that one of them may write while others read.
template <class D>
__global__ void __launch_bounds__(512, 1) delta_step(D p) {
  __shared__ __align__(16) float inputs[4][DIM], results[DIM], beta;  // the query, key, value and decays
  let_next_start();
  int head = blockIdx.x, row = blockIdx.y, position = p.rows.positions(row), slot = p.rows.slots(row);
  int part = D::part_of(head, min(warp(), 2)), column = part * DIM + 4 * lane();
  Columns<D::per_channel> columns;
  columns.load(p.columns_of(slot, head, 8 * warp()), position <= 0);
  Four taps[4], x[4], weights = four(p.weight.data + 4 * lane()), gates;
  if (warp() < 3) p.filter.load_taps(column, taps), p.filter.load_past(p.qkv, row, position, position, slot, column, x);
  int own = threadIdx.x % DIM, index = D::per_channel ? head * DIM + own : head;
  float bias = p.bias.data[index], rate = p.rates.data[head];
  await_previous();
  if (position < 0) return;

  if (warp() < 3) {
    x[3] = four(p.qkv[row] + column);
    four(inputs[warp()] + 4 * lane()) = p.activate(part, taps, x);
    if (warp() == 2 || head < D::key_heads) four(p.filter.entry(slot, position) + column) = x[3];
  } else if (warp() == 3) {
    gates = four(p.gates[row] + head * DIM + 4 * lane());
  } else if (warp() < 8) {
    inputs[3][own] = p.decay_of(p.decays[row][index], bias, rate);
  } else if (threadIdx.x == 256) {
    beta = sigmoid(p.betas[row][head]);
  }
  __syncthreads();
  Four query[4];
  columns.load_share(inputs[0], query);
  columns.advance({inputs[1], inputs[2] + 8 * warp(), inputs[3], inputs[3][0], beta});
  float2 shares = columns.answer(query);
  shares = make_float2(across_lanes<32, 4>(shares.x, Sum{}), across_lanes<32, 4>(shares.y, Sum{}));
  if (lane() < 4) *(float2*)(results + 8 * warp() + 2 * lane()) = shares;
  __syncthreads();
  if (warp() == 3) p.finish(row, head, four(results + 4 * lane()), weights, gates);
  columns.store(p.columns_of(slot, head, 8 * warp()));
}

// Block (8 rows, 4 parts), and a warp for each part. A value's warp also takes the decays of its head's channels, and
// the warp after the last part's takes the heads' scalars.
// It doesn't let the scan start early, whose few long blocks must spread over an empty GPU.
template <class D>
__global__ void __launch_bounds__(128) delta_prepare(D p) {
  int part = 4 * blockIdx.y + warp(), column = part * DIM + 4 * lane();
  Four taps[4], x[4];
  if (part < D::parts) p.filter.load_taps(column, taps);
  await_previous();
#pragma unroll 4
  for (int row = 8 * blockIdx.x; row < min(8 * blockIdx.x + 8, p.count); row++) {
    int position = p.rows.positions(row), first = p.rows.firsts(row), slot = p.rows.slots(row);
    if (part < D::parts) {
      p.filter.load_past(p.qkv, row, position, first, slot, column, x), x[3] = four(p.qkv[row] + column);
      four(p.prepared[row] + column) = p.activate(part, taps, x);
      if (int at = column - 2 * D::key_heads * DIM; D::per_channel && at >= 0)
        four(p.prepared[row] + D::channels + 4 * D::heads + at) = {p.decay(row, at), p.decay(row, at + 1),
                                                                   p.decay(row, at + 2), p.decay(row, at + 3)};
    } else if (part == D::parts) {
      bool last = row + 1 == p.count || p.rows.slots(row + 1) != slot || p.rows.positions(row + 1) != position + 1;
      int marks = position < 0 ? PADDING : (position == first ? FIRST : 0) | (last ? LAST : 0);
      for (int i = 0; i < p.save_count; i++) marks |= p.saves[i][0] == row ? SAVED : 0;
      float* scalars = p.prepared[row] + D::channels;
      for (int head = lane(); head < D::heads; head += 32)
        four(scalars + 4 * head) = {p.decay(row, head), sigmoid(p.betas[row][head]), float(marks), float(slot)};
    }
  }
}

// Block (32 value columns, head) walks through all rows, with its state in the registers of four warps. One sequence
// fills the GPU, so nothing is lost by taking sequences in turn. While those warps work on a tile of rows, four others
// bring in the next, and add up the lanes' shares of the last one's results.
template <class D>
__global__ void __launch_bounds__(256, 1) delta_scan(D p) {
  constexpr int VALUES = 2 * DIM, SCALARS = VALUES + 32, DECAYS = SCALARS + 4;
  constexpr int ROW = DECAYS + D::per_channel * DIM, TILE = 16,
                SHARES = 92;  // 16 of each 24, against bank conflicts
  int head = blockIdx.y, own = warp() % 4, first_column = 32 * blockIdx.x + 8 * own;
  auto tile_at = [](int first) { return (float (*)[ROW])dynamic_shared() + first / TILE % 2 * TILE; };
  auto shares_at = [&](int first) {
    return (float (*)[SHARES])(dynamic_shared() + 8 * TILE * ROW) + (first / TILE % 2 * 4 + own) * TILE;
  };
  await_previous();

  if (uniform_warp() >= 4) {
    int at = 4 * (threadIdx.x - 128);
    int source = at < VALUES    ? D::part_of(head, at / DIM) * DIM + at % DIM
                 : at < SCALARS ? D::part_of(head, 2) * DIM + 32 * blockIdx.x + at - VALUES
                 : at < DECAYS  ? D::channels + 4 * head
                                : D::channels + 4 * D::heads + head * DIM + at - DECAYS;
#pragma unroll 1
    for (int first = 0; first < p.count + 2 * TILE; first += TILE) {
#pragma unroll
      for (int t = 0; t < TILE; t++)
        if (at < ROW && first + t < p.count) copy_async(tile_at(first)[t] + at, p.prepared[first + t] + source);
      commit_copies();
      for (int t = lane() / 4, row = first - 2 * TILE + t; t < TILE && 0 <= row && row < p.count; t += 8, row += 8) {
        Four pairs[4];  // a lane takes two columns of a row
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i] = four(shares_at(first)[t] + 24 * (lane() % 4) + 4 * i);
        auto sum = [&](int c) {
          auto two = [&](int i) { return pairs[i][c] + pairs[i][c + 2]; };
          return (two(0) + two(1)) + (two(2) + two(3));
        };
        *(float2*)(p.results[row] + head * DIM + first_column + lane() % 4 * 2) = make_float2(sum(0), sum(1));
      }
      await_copies<0>();
      if (first < p.count + TILE) meet();
    }
    return;
  }

  using State = Columns<D::per_channel>;
  State columns;
  auto token_of = [&](float* in) {
    return typename State::Token(in + DIM, in + VALUES + 8 * own, in + DECAYS, in[SCALARS], in[SCALARS + 1]);
  };
#pragma unroll 1
  for (int first = 0; meet(), first < p.count; first += TILE) {
    auto tile = tile_at(first);
    auto keep = [&](int t, float2 shares) {
      *(float2*)(shares_at(first)[t] + 24 * (lane() % 4) + lane() / 4 * 2) = shares;
    };
    Four query[4] = {};
    if (first + TILE <= p.count && !__ballot_sync(ALL_LANES, tile[lane() % TILE][SCALARS + 2] != 0)) {
      // So that the warp seldom waits, it loads a token ahead, and answers one late.
      auto next = token_of(tile[0]);
#pragma unroll 2
      for (int t = 0; t < TILE; t++) {
        auto token = next;
        next = token_of(tile[(t + 1) % TILE]);
        float2 earlier = columns.answer(query);
        State::load_share(tile[t], query);
        columns.advance(token);
        keep((t + TILE - 1) % TILE, earlier);
      }
      keep(TILE - 1, columns.answer(query));
      continue;
    }
#pragma unroll 1
    for (int t = 0; t < min(TILE, p.count - first); t++) {
      int marks = tile[t][SCALARS + 2], slot = tile[t][SCALARS + 3];
      if (marks & FIRST) columns.load(p.columns_of(slot, head, first_column), p.rows.positions(first + t) == 0);
      State::load_share(tile[t], query);
      if (!(marks & PADDING)) columns.advance(token_of(tile[t]));
      keep(t, columns.answer(query));
      if (marks & LAST) columns.store(p.columns_of(slot, head, first_column));
      for (int i = 0; marks & SAVED && i < p.save_count; i++)
        if (p.saves[i][0] == first + t) columns.store(p.columns_of(p.saves[i][1], head, first_column));
    }
  }
}

// Block (row, 8 heads), and a warp for each head.
template <class D>
__global__ void __launch_bounds__(256) delta_gate(D p) {
  begin();
  int row = blockIdx.x, head = 8 * blockIdx.y + warp(), column = head * DIM + 4 * lane();
  if (head >= D::heads) return;
  p.finish(row, head, four(p.results[row] + column), four(p.weight.data + 4 * lane()), four(p.gates[row] + column));
}
