// The gated delta rule, in chunks that start at multiples of 16 positions. A slot holds S as it was at the last such
// boundary, and the tokens since then. A step adds its rows to those and works the chunk out again, so decode and
// prefill do the same arithmetic. A short step is one kernel, `delta_step`. In a long one, `delta_prepare` does what
// doesn't depend on S for all whole chunks at once, and `delta_scan` does the rest.
#include "convolve.cuh"
#include "delta_chunk.cuh"

// What a slot holds for a head besides S. `recent_floats` in ops/delta.py is its size.
struct Recent {
  float inputs[PAST][3 * DIM];
  Token tokens[CHUNK - 1];
  float decays[CHUNK - 1][DIM];  // there is room for these only if each channel has its own
};

// A sequence's rows in this step, from `row` on.
struct Piece {
  int slot, first;  // as in `Rows`
  int row, position, end;
};

// The tokens of one chunk that are in this step: `from` and those after it, but not `to`.
struct Visit {
  int slot, first;    // as in `Rows`
  int row, position;  // that the chunk's first token has, or would have
  int from, to;
};

// The block's threads share out the 16-byte words of T, and call use(index, target's word, source's word) for theirs.
template <class T, class Use>
DEVICE void for_words(T& target, const void* source, Use use) {
  constexpr int WORDS = sizeof(T) / 16;
  uint4 *to = (uint4*)&target + threadIdx.x, *from = (uint4*)source + threadIdx.x;
#pragma unroll
  for (int i = 0; i < WORDS; i += THREADS)
    if (i + THREADS <= WORDS || threadIdx.x < WORDS - i) use(i + int(threadIdx.x), to + i, from + i);
}

// Starts to load the rows before `from`, and clears those from `to` on.
template <class Row>
DEVICE void recall_rows(Row (&shared)[CHUNK], const Row* global, int from, int to) {
  for_words(shared, global, [&](int i, uint4* target, const uint4* source) {
    if (i < from * int(sizeof(Row) / 16)) copy_async(target, source);
    if (i >= to * int(sizeof(Row) / 16)) *target = {};
  });
}

DEVICE void copy_out(void* global, const void* shared, int bytes) {
#pragma unroll 1
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS)
    *(uint4*)((byte*)global + at) = *(uint4*)((byte*)shared + at);
}

// A thread's share of a head's 128 numbers, where half a warp has a token.
struct Share {
  Four halves[2];
  static DEVICE int token() { return threadIdx.x / 16; }
  static DEVICE int column() { return threadIdx.x % 16 * 4; }  // in each half
  DEVICE void load(float* all) { halves[0] = four(all + column()), halves[1] = four(all + column() + DIM / 2); }
};

// Heads that share a key each convolve it, and each keep its inputs. So no block reads what another writes.
template <int KEY_HEADS, int HEADS, bool PER_CHANNEL, bool SIGMOID>
struct Delta {
  static constexpr bool per_channel = PER_CHANNEL;
  using Filter = Convolution<(2 * KEY_HEADS + HEADS) * DIM, 1>;

  View<float> qkv, gates, betas, decays, taps, rates, bias, weight, states, recents;
  View<half> out;
  View<Chunk<PER_CHANNEL>> chunks;  // [rows / 16 * heads]: each whole chunk, by its first row
  Rows rows;
  View<int> saves;
  float epsilon, floor;
  int count, save_count;

  static DEVICE int head() { return blockIdx.x; }
  DEVICE float* state(int slot) const { return states[slot] + head() * DIM * DIM; }
  DEVICE Chunk<PER_CHANNEL>* prepared(int row) const { return chunks[row / CHUNK * HEADS + head()]; }

  DEVICE Recent& recent(int slot) const {
    return *(Recent*)((byte*)recents[slot] + head() * (sizeof(Recent) - !PER_CHANNEL * sizeof(Recent::decays)));
  }

  DEVICE bool holds(int row, int slot, int position) const {
    int safe = min(row, count - 1);
    return (row < count) & (rows.slots(safe) == slot) & (rows.positions(safe) == position);
  }

  // To find the end, a warp probes 32 rows at a time, in ever shorter strides. Padding gets a position before `first`.
  DEVICE Piece piece_from(int start, int stride) const {
    int slot = uniform(rows.slots(start)), first = uniform(rows.firsts(start)), own = uniform(rows.positions(start));
    if (own < 0) return {slot, 0, start, -1, start + 1};
    int row = start, position = own;
    while (stride) {
      int ahead = (lane() + 1) * stride;
      int found = __popc(__ballot_sync(ALL_LANES, holds(row + ahead, slot, position + ahead)));
      row += found * stride, position += found * stride;
      if (found < 32) stride /= 16;
    }
    return {slot, first, start, own, row + 1};
  }

  // Calls use(row, slot) for each save after one of these rows.
  template <class Use>
  DEVICE void for_saves(int from, int to, Use use) const {
#pragma unroll 1
    for (int i = lane(); i - lane() < save_count; i += 32) {
      int row = i < save_count ? saves[i][0] : -1, slot = i < save_count ? saves[i][1] : 0;
      for (unsigned lanes = __ballot_sync(ALL_LANES, from <= row && row < to); lanes; lanes &= lanes - 1)
        use(__shfl_sync(ALL_LANES, row, __ffs(lanes) - 1), __shfl_sync(ALL_LANES, slot, __ffs(lanes) - 1));
    }
  }

  DEVICE float decay_of(float x, float rate) const {
    return expf(floor ? floor * quick_sigmoid(-rate * x) : rate * softplus(x));
  }

  // Gives the workspace its tokens, queries and decays. No other kernel of a step writes this layer's slots, so what
  // they hold loads early. Six warps convolve: two each for the query, the key and the value.
  DEVICE void gather(Workspace<PER_CHANNEL>& work, const Visit& v) const {
    Recent& old = recent(v.slot);
    int role = uniform_warp(), part = role % 3, own = part * DIM + 4 * lane();
    int own_from = role < 6 ? v.from + role / 3 : 2 * CHUNK;  // the last two warps take the betas and decays instead
    int column = (part * KEY_HEADS + (part < 2 ? head() % KEY_HEADS : head())) * DIM + 4 * lane();
#pragma unroll 1
    for (int i = own_from - PAST; i < v.from; i += 2) {
      int position = v.position + i;
      if (position < 0)
        four(work.inputs[PAST + i] + own) = {};
      else
        copy_async(work.inputs[PAST + i] + own,
                   position < v.first ? old.inputs[PAST + position - v.first] + own : qkv[v.row + i] + column);
    }
    recall_rows(work.chunk.tokens, old.tokens, v.from, v.to);
    if constexpr (PER_CHANNEL) recall_rows(work.decays, old.decays, v.from, v.to);
    Four own_taps[4];
    Filter{taps}.load_taps(column, own_taps);
    int channel = threadIdx.x % DIM;
    float rate = rates.data[head()], own_bias = bias.data[PER_CHANNEL ? head() * DIM + channel : head()];
    int token = v.from + lane();
    const float* own_scalar = (role == 6 ? betas[v.row + token] : decays[v.row + token]) + head();
    View<float> own_qkv = {qkv[v.row] + column, qkv.stride};
    await_previous();

    float scalar = role >= 6 && token < v.to ? *own_scalar : 0;
#pragma unroll 1
    for (int i = own_from; i < v.to; i += 2) copy_async(work.inputs[PAST + i] + own, own_qkv[i]);
#pragma unroll 1
    for (int i = v.from + role; PER_CHANNEL && i < v.to; i += THREADS / 32)
      copy_async(work.decays[i] + 4 * lane(), decays[v.row + i] + head() * DIM + 4 * lane());
    commit_copies(), await_copies<0>();
    __syncthreads();

    View<half> targets = {work.chunk.tokens[0].key + (part - 1) * DIM + 4 * lane(), sizeof(Token)};
    if (part == 0) targets = {work.chunk.queries[0] + 4 * lane(), 2 * WIDE};
#pragma unroll 1
    for (int i = own_from; i < v.to; i += 2) {
      auto input = [&](int tap) { return four(work.inputs[i + tap] + own); };
      Four x = Filter::apply(own_taps, {input(0), input(1), input(2), input(3)});
      float factor =
          part == 2 ? 1 : rsqrtf(across_lanes(x.squares(), Sum{}) + 1e-6f) * (part ? 1 : 0.08838834764831845f);
      *(uint2*)targets[i] = Four{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}.fp16();
    }
    if (role == 6 && token < v.to) work.chunk.tokens[token].beta = quick_sigmoid(scalar);
    if (role == 7 && token < v.to) work.chunk.tokens[token].decay = PER_CHANNEL ? 1 : decay_of(scalar + own_bias, rate);
#pragma unroll 1
    for (int i = v.from + threadIdx.x / DIM; PER_CHANNEL && i < v.to; i += THREADS / DIM)
      work.decays[i][channel] = decay_of(work.decays[i][channel] + own_bias, rate);
    __syncthreads();
  }

  // Gives a slot all but S, to go on at token `to`. It already has the tokens before `from`.
  DEVICE void keep(const Workspace<PER_CHANNEL>& work, int slot, int from, int to) const {
    Recent& own = recent(slot);
    int tokens = to < CHUNK ? to - from : 0;
    copy_out(own.inputs, work.inputs[to], sizeof own.inputs);
    copy_out(own.tokens + from, work.chunk.tokens + from, tokens * sizeof(Token));
    if (PER_CHANNEL) copy_out(own.decays[from], work.decays[from], tokens * 4 * DIM);
  }

  // The norm and the gate, for the thread's token. Its row is -1 if it isn't wanted.
  DEVICE void finish(Results& results, int row, const Share& weights, const Share& own_gates) const {
    Share own;
    own.load(results[own.token()]);
    float factor = rsqrtf(across_lanes<16>(own.halves[0].squares() + own.halves[1].squares(), Sum{}) / DIM + epsilon);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      Four x = own.halves[i], gate = own_gates.halves[i];
#pragma unroll
      for (int c = 0; c < 4; c++)
        x[c] = x[c] * factor * (weights.halves[i][c] * quick_sigmoid(gate[c]) * (SIGMOID ? 1 : gate[c]));
      if (row >= 0) store_operand(operand_at(out[row] + head() * DIM, own.column()), DIM / 2 * i, x);
    }
  }
};

// Block (head, 16 rows) takes the whole chunk that starts in those rows, if there is one.
// It doesn't let the scan start early, whose few long blocks must spread over an empty GPU.
template <class D>
__global__ void __launch_bounds__(THREADS) delta_prepare(D p) {
  auto& work = *(Workspace<D::per_channel>*)dynamic_shared();
  int row = CHUNK * blockIdx.y + lane() % CHUNK;
  int slot = p.rows.slots(row), first = p.rows.firsts(row), position = p.rows.positions(row);
  int found =
      __ffs(__ballot_sync(ALL_LANES, position % CHUNK == 0 && p.holds(row + CHUNK - 1, slot, position + CHUNK - 1)));
  await_previous();
  if (!found) return;
  auto its = [&](int own) { return __shfl_sync(ALL_LANES, own, found - 1); };
  p.gather(work, {its(slot), its(first), its(row), its(position), 0, CHUNK});
  work.relate();
  __syncthreads();
  for_words(*p.prepared(row), &work.chunk, [](int, uint4* target, const uint4* source) { *target = *source; });
}

// The shared memory of `scan_piece`.
template <bool PER_CHANNEL, bool PREPARED>
struct ScanMemory {
  static constexpr int STAGES = !PREPARED ? 1 : PER_CHANNEL ? 2 : 3;
  struct Stage {
    Chunk<PER_CHANNEL> chunk;
    float gates[CHUNK][DIM];  // of the chunk before it
  };

  Results results[1 + PREPARED];
  union {
    Workspace<PER_CHANNEL> work;
    Stage stages[STAGES];
  };
};

// Takes in prepared chunks from this row on. While it works on one, it loads those ahead and finishes the last.
template <class D, class Memory>
DEVICE void scan_prepared(const D& p, Memory& memory, State<D::per_channel>& state, int row, int chunks) {
  constexpr int STAGES = Memory::STAGES;
  Share weights, gates;
  auto gates_of = [&](int i) { return p.gates[row + CHUNK * i + gates.token()] + p.head() * DIM; };
  auto fetch = [&](int i) {
    auto& stage = memory.stages[i % STAGES];
    i = min(i, chunks - 1);
    for_words(stage.chunk, p.prepared(row + CHUNK * i), [](int, uint4* to, uint4* from) { copy_async(to, from); });
    float *target = stage.gates[gates.token()] + gates.column(), *source = gates_of(max(i - 1, 0)) + gates.column();
    copy_async(target, source), copy_async(target + DIM / 2, source + DIM / 2);
    commit_copies();
  };
  weights.load(p.weight.data);
  __syncthreads();
  for (int i = 0; i < STAGES - 1; i++) fetch(i);
#pragma unroll 1
  for (int i = 0; i < chunks; i++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(i + STAGES - 1);
    auto& stage = memory.stages[i % STAGES];
    gates.load(stage.gates[gates.token()]);
    p.finish(memory.results[(i + 1) % 2], i ? row + CHUNK * (i - 1) + gates.token() : -1, weights, gates);
    Reading reading(state);
    reading.look_up(stage.chunk);
    state.advance(stage.chunk, reading.answer(stage.chunk, memory.results[i % 2]));
  }
  gates.load(gates_of(chunks - 1));
  await_copies<0>();
  __syncthreads();
  p.finish(memory.results[(chunks - 1) % 2], row + CHUNK * (chunks - 1) + gates.token(), weights, gates);
}

// Takes a piece from its first row to its end.
template <bool PREPARED, class D>
DEVICE void scan_piece(const D& p, Piece piece) {
  auto& memory = *(ScanMemory<D::per_channel, PREPARED>*)dynamic_shared();
  auto& work = memory.work;
  auto [slot, first, row, position, end] = piece;
  State<D::per_channel> state;
  state.load(p.state(slot), first < CHUNK);
  auto save = [&](int, int target) { state.store(p.state(target)); };
#pragma unroll 1
  do {
    if constexpr (PREPARED) {
      int kept = end - 1;  // the next row that leaves something in a slot, for which a prepared chunk isn't enough
      p.for_saves(row, end, [&](int saved, int) { kept = min(kept, saved); });
      if (int chunks = position % CHUNK ? 0 : (kept - row) / CHUNK) {
        scan_prepared(p, memory, state, row, chunks), state.store(p.state(slot));
        row += CHUNK * chunks, position += CHUNK * chunks;
      }
    }
    int from = unsigned(position) % CHUNK, to = min(from + end - row, int(CHUNK));
    Visit v = {slot, first, row - from, position - from, from, to};
    row += to - from, position += to - from;
    Reading reading(state);
    __syncthreads();
    p.gather(work, v);
    Share weights, gates;
    int own_row = from <= gates.token() && gates.token() < to ? v.row + gates.token() : -1;
    weights.load(p.weight.data), gates.load(p.gates[max(own_row, v.row + from)] + p.head() * DIM);
    work.relate();
    reading.look_up(work.chunk);
    __syncthreads();
    uint4 changes = reading.answer(work.chunk, memory.results[0]);
    __syncthreads();
    p.finish(memory.results[0], own_row, weights, gates);

    if (row == end) p.keep(work, slot, from, to);
    bool needs_s = to == CHUNK;
    p.for_saves(v.row + from, row, [&](int saved, int target) {
      p.keep(work, target, 0, saved + 1 - v.row);
      needs_s |= PREPARED || v.position > first || saved + 1 == end;  // or else the next row's block saves S
    });
    if (!needs_s) return;
    state.load(p.state(slot), v.position == 0);  // again, since only its fp16 copy stayed in registers
    p.for_saves(v.row + from, row - (to == CHUNK), save);
    if (to < CHUNK) return;
    state.advance(work.chunk, changes), state.store(p.state(slot));
    p.for_saves(row - 1, row, save);
  } while (row < end);
}

// Block (head, row) takes the piece that starts in that row. One SM is slow to write many copies of S. So if a piece
// leaves S as it is, the blocks of its later rows each copy S for a save just before their row.
// Two blocks share an SM, unless decays for each channel need more registers.
template <class D>
__global__ void __launch_bounds__(THREADS, D::per_channel ? 1 : 2) delta_step(D p) {
  let_next_start();
  Piece piece = p.piece_from(blockIdx.y, 1);
  auto [slot, first, row, position, end] = piece;
  if (position == first) {
    scan_piece<false>(p, piece);
  } else if (position > first && (position + end - row) / CHUNK == first / CHUNK) {
    State<D::per_channel> state;
    state.load(p.state(slot), first < CHUNK);
    await_previous();
    p.for_saves(row - 1, row, [&](int, int target) { state.store(p.state(target)); });
  } else if (row == 0) {
    await_previous();  // all rows may be padding
  }
}

// Block (head, some rows) takes the pieces that start in those rows, after `delta_prepare`.
template <class D>
__global__ void __launch_bounds__(THREADS, 1) delta_scan(D p) {
  begin();
  int block_rows = divide_up(p.count, gridDim.y);
#pragma unroll 1
  for (int row = block_rows * blockIdx.y; row < min(block_rows * (blockIdx.y + 1), p.count);) {
    Piece piece = p.piece_from(row, 256);
    if (piece.position == piece.first) scan_piece<true>(p, piece);
    row = piece.end;
  }
}
