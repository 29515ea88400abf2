// Weights as a file has them, cut into the pieces that one block packs at a time.
#pragma once
#include "mailbox.cuh"
#include "steps.cuh"
#include "system.cuh"

constexpr int PIECE_BYTES = 24 * 1024;

template <int TYPE, int COLUMNS>
constexpr __host__ __device__ int row_bytes() {
  if constexpr (TYPE == F32)
    return 4 * COLUMNS;
  else if constexpr (TYPE == F16 || TYPE == BF16)
    return 2 * COLUMNS;
  else
    return COLUMNS / Block<TYPE>::numbers * Block<TYPE>::bytes;
}

// Reads from the file start at a line of 128 bytes, so this many come before the first that is wanted.
DEVICE int lead_of(const byte* source) { return (unsigned long long)source % 128; }

// Bytes of the file on their way into shared memory, which needs room for 256 more.
struct FileRows {
  const byte* source;
  int bytes;

  DEVICE int lead() const { return lead_of(source); }

  DEVICE void start_copy(byte* stage) const {
    for (int at = 16 * threadIdx.x; at < lead() + bytes; at += 16 * blockDim.x)
      copy_async(stage + at, source - lead() + at);
  }
};

// A tensor, cut into pieces of 2 to 16 rows.
template <int TYPE, int ROWS, int COLUMNS>
struct Tensor {
  using S = Step<TYPE, COLUMNS>;
  static constexpr int stride = row_bytes<TYPE, COLUMNS>(), fitting = PIECE_BYTES / stride;
  static constexpr int piece_rows = fitting >= 16 ? 16 : fitting >= 8 ? 8 : fitting >= 4 ? 4 : 2;
  static constexpr int pieces = divide_up(ROWS, 16) * 16 / piece_rows;
  static constexpr long long file_bytes = (long long)ROWS * stride;
  static constexpr long long packed_bytes = (long long)divide_up(ROWS, 16) * S::tile_bytes;

  const byte* source;
  byte* target;

  DEVICE FileRows piece(int index) const {
    int first = index * piece_rows;
    return {source + (long long)min(first, ROWS - 1) * stride, min(max(ROWS - first, 0), piece_rows) * stride};
  }

  DEVICE void pack(int index, const byte* rows) const {
    int first = index * piece_rows;
    for (int i = threadIdx.x; i < S::count * 2 * piece_rows; i += blockDim.x) {
      // Adjacent lanes take adjacent groups. Taking different rows would make for bank conflicts in shared memory.
      int group = i % (4 * S::count), row = i / (4 * S::count) * 2, step = group / 4, t = group % 4;
      typename S::Row packed[2] = {};
#pragma unroll
      for (int r = 0; r < 2; r++)
        if (first + row + r < ROWS && 32 * group < COLUMNS) S::F::pack(rows + (row + r) * stride, group, packed[r]);
      S::store(target + (long long)(first / 16) * S::tile_bytes, step, (first % 16 + row) / 2 * 4 + t, packed[0],
               packed[1]);
    }
  }
};

// A layer's experts in the file. A slot holds gate, up and down.
template <int GATE, int UP, int DOWN, int WIDTH, int EXPERT_WIDTH>
struct Experts {
  using G = Tensor<GATE, EXPERT_WIDTH, WIDTH>;
  using U = Tensor<UP, EXPERT_WIDTH, WIDTH>;
  using D = Tensor<DOWN, WIDTH, EXPERT_WIDTH>;

  View<byte> gate, up, down;

  struct One {
    static constexpr int pieces = G::pieces + U::pieces + D::pieces;
    G gate;
    U up;
    D down;

    template <class Visit>
    DEVICE auto with_part(int index, Visit visit) const {
      if (index < G::pieces) return visit(gate, index);
      return index < G::pieces + U::pieces ? visit(up, index - G::pieces) : visit(down, index - G::pieces - U::pieces);
    }
    DEVICE FileRows piece(int index) const {
      return with_part(index, [](auto& part, int i) { return part.piece(i); });
    }
    DEVICE void pack(int index, const byte* rows) const {
      with_part(index, [&](auto& part, int i) { part.pack(i, rows); });
    }
  };

  // Where `fetch_ahead` finds an expert, or 0 if it is out of reach. A pinned file has them all.
  DEVICE long long home(int) const { return 1; }
  DEVICE One one_at(long long, long long expert, byte* slot) const { return one(expert, slot); }

  DEVICE One one(long long expert, byte* slot) const {
    return {{gate.data + expert * gate.stride, slot},
            {up.data + expert * up.stride, slot + G::packed_bytes},
            {down.data + expert * down.stride, slot + G::packed_bytes + U::packed_bytes}};
  }
};

// The same, as the host's readers leave them in RAM. Here `gate`, `up` and `down` are offsets into the file.
template <class E>
struct ReadExperts {
  E file;
  View<Mailbox::Word> homes;  // of the layer

  DEVICE typename E::One one_at(long long address, long long expert, byte* slot) const {
    typename E::One one = file.one(expert, slot);
    auto place = [&](auto& part) {  // see Reader::room_for
      part.source = (const byte*)(address + (unsigned long long)part.source % Mailbox::PAGE);
      address += (part.file_bytes + 2 * Mailbox::PAGE - 1) / Mailbox::PAGE * Mailbox::PAGE;
    };
    place(one.gate), place(one.up), place(one.down);
    return one;
  }

  DEVICE long long home(int expert) const { return load_acquire(homes.data[expert]); }
};

// A block's share of some weights: every `blocks`-th piece from `block` on, up to `end`.
struct Share {
  int block, blocks, end = 1 << 30;
  int skipped = 0;  // so many pieces at the start of the first weights are left out
};

// Moves the block's share of weights(0) to weights(count - 1) through a ring of STAGES.
template <int STAGES, int STAGE_BYTES, class Weights>
DEVICE void move(int count, Weights weights, Share own = {int(blockIdx.x), int(gridDim.x)}) {
  auto before = [&](int end) { return divide_up(max(end - own.block, 0), own.blocks); };
  int share = before(min(own.end, decltype(weights(0))::pieces)), first = before(own.skipped), turns = count * share;
  auto index = [&](int turn) { return own.block + turn % share * own.blocks; };
  auto stage = [](int turn) { return dynamic_shared() + turn % STAGES * STAGE_BYTES; };
  auto start = [&](int turn) {
    if (turn < turns) weights(turn / share).piece(index(turn)).start_copy(stage(turn));
    commit_copies();
  };
  for (int turn = first; turn < first + STAGES; turn++) start(turn);
  for (int turn = first; turn < turns; turn++) {
    auto one = weights(turn / share);
    await_copies<STAGES - 1>();
    __syncthreads();
    one.pack(index(turn), stage(turn) + one.piece(index(turn)).lead());
    __syncthreads();
    start(turn + STAGES);
  }
}
