// Finding an expert's slot, by the rules of `Board` in devices/experts.py.
#pragma once

#include "arguments.h"

struct Placement {
  Int slot;  // -1 for a miss that isn't kept
  bool hit;
};

class Placer {
 public:
  Placer(const Board& board, const ExpertLayer& layer) : board_(board), layer_(layer) {}

  // The layer's uses must be on the board first, so that no expert that it needs is evicted.
  Placement place(Int expert) const {
    Int number = layer_.index * board_.slot_of.columns + expert;
    int32_t& slot = slot_of(number);
    bool hit = slot >= 0;
    count(hit ? HITS : MISSES)++;
    if (!hit) {
      int32_t& filled = *board_.filled.row<int32_t>(layer_.pool);
      slot = filled < layer_.slots.rows ? filled++ : evict_below(score(number) + 1);
    }
    return {slot, hit};
  }

 private:
  enum Count { HITS, MISSES, EVICTIONS };

  int32_t& count(Count which) const { return *board_.counts.row<int32_t>(which); }
  int32_t& slot_of(Int number) const { return board_.slot_of.row<int32_t>(0)[number]; }
  float score(Int number) const { return board_.scores.row(0)[number]; }

  int32_t evict_below(float limit) const {
    const int32_t* victims = board_.victims.row<int32_t>(layer_.pool);
    int32_t& cursor = *board_.cursors.row<int32_t>(layer_.pool);
    for (; cursor < board_.victims.columns && victims[cursor] >= 0; cursor++) {
      int32_t victim = victims[cursor], slot = slot_of(victim);
      if (slot < 0 || board_.uses.row<int32_t>(0)[victim]) continue;
      if (!(score(victim) < limit)) break;
      cursor++;
      count(EVICTIONS)++;
      slot_of(victim) = -1;
      return slot;
    }
    return -1;
  }

  const Board& board_;
  const ExpertLayer& layer_;
};
