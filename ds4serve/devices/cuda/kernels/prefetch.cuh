// Prefetching in decode. While the link is idle, the likeliest miss of the next layer is copied to a spare buffer in
// VRAM, as the file has it. If that layer does miss it, its fetch packs what has arrived from there.
//
// Guessing runs beside the step, so it may read an input, a slot or a credit that is changing. That can only make for
// another guess: one block decides, and the fetch reads the decision after the copy has ended.
#pragma once
#include "jobs.cuh"
#include "pieces.cuh"

// A right guess saves several times what a wrong one costs. While the credit is negative guesses are still made and
// scored, but nothing is copied.
enum Credit { RIGHT_GUESS = 4, WRONG_GUESS = -1, MOST_CREDIT = 32 };

struct Prefetch {
  View<Guess> guess;  // the layer's; without it, nothing was prefetched
  View<byte> spare;
  View<int> credit, counts;  // `counts` is `CacheTable.prefetches`

  // One thread calls it, once the layer's misses are known.
  DEVICE void settle(int expert, bool right, bool copied) const {
    guess.data->stop = 0;
    if (expert < 0) return;
    credit(0) = min(max(credit(0) + (right ? RIGHT_GUESS : WRONG_GUESS), -MOST_CREDIT), int(MOST_CREDIT));
    if (copied) counts(0) += 1, counts(1) += right;
  }
};

// How an expert lies in the spare buffer: its three parts one after another, each widened to whole lines of 128 bytes.
template <class One>
struct Spare {
  static constexpr int room(long long bytes) { return divide_up(bytes, 128) * 128 + 128; }
  static constexpr int up_start = room(decltype(One::gate)::file_bytes);
  static constexpr int down_start = up_start + room(decltype(One::up)::file_bytes);
  static constexpr int bytes = down_start + room(decltype(One::down)::file_bytes);

  // Where the file has the 16 bytes at `offset`, or null if they are padding.
  static DEVICE const byte* source(const One& file, int offset) {
    auto in = [](auto& part, int at) {
      return at < lead_of(part.source) + part.file_bytes ? part.source - lead_of(part.source) + at : nullptr;
    };
    if (offset < up_start) return in(file.gate, offset);
    return offset < down_start ? in(file.up, offset - up_start) : in(file.down, offset - down_start);
  }

  static DEVICE One copy(One one, const byte* spare) {
    one.gate.source = spare + lead_of(one.gate.source), one.up.source = spare + up_start + lead_of(one.up.source);
    one.down.source = spare + down_start + lead_of(one.down.source);
    return one;
  }

  // The first of the copy's pieces that doesn't end by `end`.
  static DEVICE int first_missing(const One& copy, const byte* end) {
    int low = 0;  // the ends increase, since an expert has whole tiles of rows
    for (int high = One::pieces; low < high;) {
      FileRows piece = copy.piece((low + high) / 2);
      piece.source + piece.bytes <= end ? low = (low + high) / 2 + 1 : high = (low + high) / 2;
    }
    return low;
  }
};
