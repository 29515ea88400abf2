// Fetches weights that aren't pinned with their file: experts from a cache in RAM or from disk, and rows of embeddings
// from disk. `mailbox.cuh` has the protocol. These kernels wait only for the host, and each wait has a deadline.
#include "jobs.cuh"
#include "pieces.cuh"

using Word = Mailbox::Word;

// One step's, which the host reads and renews after it.
struct Tally {
  View<int> step;
  View<int> hits;  // in RAM, of the layers that didn't ask the host
  View<int> lost;  // for each row, whether it needed something that couldn't be read
};

// A display's watchdog kills a kernel that runs for long. There a wait is spread over several launches: each ends after
// `seconds`, and the next goes on from there. Elsewhere there is one launch, and `seconds` is for each of its waits.
struct __align__(8) Patience {
  float seconds;
  int launch, launches;

  DEVICE bool last() const { return launch + 1 == launches; }
};

// One thread's waits.
struct Waits {
  static constexpr Word LATE = -2;
  long long deadline;

  DEVICE void start(const Patience& patience) { deadline = nanoseconds() + (long long)(patience.seconds * 1e9f); }

  // The word once it is as wanted, or LATE. The clock is read first, since the GPU may have been another's meanwhile.
  template <class Wanted>
  DEVICE Word until(const Patience& patience, const Word& word, Wanted wanted) {
    for (;; nap()) {
      bool late = nanoseconds() > deadline;
      if (Word value = load_acquire(word); wanted(value)) {
        if (patience.launches == 1) start(patience);
        return value;
      }
      if (late) return LATE;
    }
  }
};

// What `ask` leaves in VRAM for `receive`.
struct Handover {
  static constexpr int FINISHED = -1;
  Word requests;                 // so far
  int posted;                    // whether this layer has made one
  int next[Mailbox::BLOCKS];     // the answer at which each block goes on, or FINISHED
  Word homes[Mailbox::EXPERTS];  // of each fetch
};
static_assert(sizeof(Handover) <= 16384, "`fed.py` allocates this much");

// Looks the misses up in RAM, and asks the host only if some aren't there, or if the next layer is to be read ahead.
// `scores` and `slot_of` are that layer's. One block.
template <int EXPERTS>
__global__ void __launch_bounds__(256)
    ask(View<Mailbox> mailbox, View<Handover> handover, Tally tally, View<Word> homes, View<int> count,
        View<Fetch> fetches, View<float> scores, View<int> slot_of, int layer, int blocks) {
  begin();  // the blocks of `receive` take their SMs before the hits fill them all
  Mailbox& box = *mailbox.data;
  Handover& own = *handover.data;
  int misses = count(0);
  bool absent = false;
  for (int i = threadIdx.x; i < misses; i += blockDim.x)
    absent |= !(own.homes[i] = load_acquire(homes.data[fetches(i).expert]));
  if (threadIdx.x < Mailbox::BLOCKS) own.next[threadIdx.x] = 0;
  bool posts = __syncthreads_or(absent) || scores;
  if (threadIdx.x == 0) own.posted = posts;
  if (!posts) {
    if (threadIdx.x == 0 && misses) tally.hits(0) += misses;
    return;
  }

  for (int i = threadIdx.x; i < misses; i += blockDim.x) box.wanted[i] = {int(fetches(i).expert), own.homes[i] != 0};
  for (int e = threadIdx.x; scores && e < EXPERTS; e += blockDim.x)
    box.prospects[e] = slot_of.data[e] < 0 ? fmaxf(scores.data[e], 0) : -1;
  if (threadIdx.x == 0)
    box.step = tally.step(0), box.layer = layer, box.count = misses, box.blocks = blocks,
    box.reads_ahead = bool(scores);
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) store_release(box.asked, ++own.requests);
}

// Leaves the piece where `FileRows::start_copy` would.
DEVICE void copy_fresh(const FileRows& piece, byte* stage) {
  int end = piece.lead() + piece.bytes, stride = 16 * blockDim.x;
  for (int at = 16 * threadIdx.x; at < end; at += 3 * stride) {
    uint4 held[3] = {};
#pragma unroll
    for (int i = 0; i < 3; i++)
      if (at + i * stride < end) held[i] = load_fresh(piece.source - piece.lead() + at + i * stride);
#pragma unroll
    for (int i = 0; i < 3; i++)
      if (at + i * stride < end) *(uint4*)(stage + at + i * stride) = held[i];
  }
}

// Moves the block's share of an expert that is being read, each piece as soon as it has arrived. `own` has offsets into
// the answer's buffer for sources. Returns FAILED, LATE or some bytes.
template <class One>
DEVICE Word follow(const One& own, const Mailbox::Answer& answer, Waits& waits, const Patience& patience) {
  __shared__ Word ready, address;
  __syncthreads();
  if (threadIdx.x == 0) ready = address = 0;
  __syncthreads();
  for (int index = blockIdx.x; index < own.pieces; index += gridDim.x) {
    FileRows piece = own.piece(index);
    Word end = (Word)piece.source + max(piece.bytes, 1);
    if (ready < end) {
      __syncthreads();
      if (threadIdx.x == 0) {
        ready = waits.until(patience, answer.ready, [=](Word now) { return now >= end || now == Mailbox::FAILED; });
        if (ready > 0 && !address) address = load_acquire(answer.address);
      }
      __syncthreads();
    }
    if (ready < 0) break;
    piece.source = (const byte*)(address + (Word)piece.source);
    copy_fresh(piece, dynamic_shared());
    __syncthreads();
    own.pack(index, dynamic_shared() + piece.lead());
    __syncthreads();
  }
  return ready;
}

// What must be undone for an expert that can't be read. The next step may be launched already, so the host can't do it.
struct Undo {
  View<int> chosen;
  View<int> slot_of;  // of the layer
  View<int> vacant;   // of its pool, as in `look_up.cuh`
  int rows, used;

  DEVICE void operator()(int expert, View<int> lost) const {
    for (int pair = threadIdx.x; pair < rows * used; pair += blockDim.x)
      if (chosen[pair / used][pair % used] == expert) lost(pair / used) = 1;
    if (threadIdx.x > 0) return;
    if (int slot = atomicExch(&slot_of.data[expert], -1); slot >= 0) vacant.data[1 + atomicAdd(vacant.data, 1)] = slot;
  }
};

// Fetches the misses that have a home as `fetch_experts` would, and the others in the host's order. All blocks must be
// able to run at once, since the host reuses a buffer only when they are all done with it.
template <class E, int STAGES, int STAGE_BYTES, int EXPERTS>
__global__ void __launch_bounds__(512, 2)
    receive(E experts, View<Mailbox> mailbox, View<Handover> handover, Tally tally, View<int> count,
            View<Fetch> fetches, View<byte> staging, View<int> marks, int turn, Undo undo, Patience patience) {
  __shared__ byte* slots[EXPERTS];
  __shared__ Word homes[EXPERTS];
  __shared__ short order[EXPERTS];
  __shared__ int at_home, answers, expert;
  __shared__ Waits waits;
  if (threadIdx.x == 0) at_home = 0, answers = 1, expert = Mailbox::AT_HOME;
  await_previous();
  Mailbox& box = *mailbox.data;
  Handover& own = *handover.data;
  int misses = count(0), posted = own.posted, next = own.next[blockIdx.x];
  if ((misses == 0 && !posted) || next == Handover::FINISHED) return;
  __syncthreads();
  for (int i = threadIdx.x; i < misses; i += blockDim.x) {
    auto [slot, wanted] = fetches(i);
    slots[wanted] = slot, homes[wanted] = own.homes[i];
    bool staged = marks && slot == staging[wanted] && marks[wanted][blockIdx.x] == turn;
    if (homes[wanted] && !staged) order[atomicAdd(&at_home, 1)] = wanted;
  }
  if (posted && threadIdx.x == 0) {
    waits.start(patience);
    Word number = own.requests;
    bool taken = !load_acquire(box.gave_up) &&
                 waits.until(patience, box.taken, [=](Word now) { return now == number; }) == number;
    answers = taken ? load_acquire(box.answer_count) : -1;
    if (!taken && patience.last()) store_release(box.gave_up, 1);
  }
  __syncthreads();
  if (answers < 0) return;

  for (; next < answers; next++) {
    if (posted) {
      if (threadIdx.x == 0) expert = load_acquire(box.answers[next].expert);
      __syncthreads();
    }
    if (expert == Mailbox::AT_HOME) {
      move<STAGES, STAGE_BYTES>(at_home,
                                [&](int i) { return experts.one_at(homes[order[i]], order[i], slots[order[i]]); });
    } else {
      Word ready = follow(experts.one_at(0, expert, slots[expert]), box.answers[next], waits, patience);
      if (ready == Waits::LATE && !patience.last()) break;
      if (ready < 0) undo(expert, tally.lost);
    }
    if (posted) {
      __syncthreads();
      if (threadIdx.x == 0) store_release(box.done[blockIdx.x], next + 1);
    }
  }
  if (threadIdx.x == 0) own.next[blockIdx.x] = next < answers ? next : Handover::FINISHED;
}

// Has the host read `count` rows of a table into the mailbox. Number i is for the step's row first + i / PER_ROW.
// One block.
template <int PER_ROW>
__global__ void __launch_bounds__(256) read_rows(View<RowMailbox> mailbox, View<Word> requests, Tally tally, int table,
                                                 View<int> numbers, int first, int count, Patience patience) {
  __shared__ bool late, failures;
  await_previous();
  RowMailbox& box = *mailbox.data;
  if (patience.launch == 0) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) box.numbers[i] = numbers(i);
    if (threadIdx.x == 0) box.step = tally.step(0), box.table = table, box.count = count;
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) store_release(box.asked, ++requests(0));
  }
  if (threadIdx.x == 0) {
    Waits waits;
    waits.start(patience);
    Word number = requests(0);
    late = waits.until(patience, box.answered, [=](Word now) { return now == number; }) != number;
    failures = !late && load_acquire(box.failures);
  }
  __syncthreads();
  if (late ? !patience.last() : !failures) return;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    if (late || *(volatile byte*)&box.failed[i]) tally.lost(first + i / PER_ROW) = 1;
}
