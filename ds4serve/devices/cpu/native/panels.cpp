#include "panels.h"

#include <algorithm>
#include <cstring>

#include "calls.h"
#include "types.h"

namespace {

// One round of a transposition: three of them turn 8 vectors of 8 two-byte units.
using Units = uint16_t __attribute__((vector_size(16)));
void zip(Units (&square)[8]) {
  Units zipped[8];
  for (int i = 0; i < 4; i++) {
    Units a = square[i], b = square[i + 4];
    zipped[2 * i] = Units{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
    zipped[2 * i + 1] = Units{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
  }
  std::copy_n(zipped, 8, square);
}

// Interleaves the first `bytes` of 16 rows.
template <int UNIT>
void interleave(const byte* rows, Int row_bytes, Int bytes, byte* out) {
  Int at = 0;
  if constexpr (UNIT == 2) {
    for (; at + 16 <= bytes; at += 16) {
      // Sixteen rows at once defeat the processor's prefetcher, so the next panel is fetched in order.
      for (int line = 0; line < 4; line++) __builtin_prefetch(rows + (row_bytes + at) * PANEL + 64 * line);
      for (int row = 0; row < PANEL; row += 8) {
        Units square[8];
        for (int i = 0; i < 8; i++) std::memcpy(&square[i], rows + (row + i) * row_bytes + at, 16);
        for (int round = 0; round < 3; round++) zip(square);
        for (int i = 0; i < 8; i++) std::memcpy(out + (at + 2 * i) * PANEL + 2 * row, &square[i], 16);
      }
    }
  }
  for (; at < bytes; at += UNIT) {
    for (int row = 0; row < PANEL; row++) std::memcpy(out + at * PANEL + row * UNIT, rows + row * row_bytes + at, UNIT);
  }
}

template <int TYPE>
void pack(const byte* rows, Int row_bytes, byte* panel) {
  if constexpr (is_float(TYPE)) {
    interleave<TYPE == blocks::F32 ? 4 : 2>(rows, row_bytes, row_bytes, panel);
  } else if constexpr (constexpr int BYTES = blocks::Block<TYPE>::bytes; BYTES % 2) {
    for (Int at = 0; at < row_bytes; at += BYTES) {
      interleave<1>(rows + at, row_bytes, 1, panel + at * PANEL);
      interleave<2>(rows + at + 1, row_bytes, BYTES - 1, panel + (at + 1) * PANEL);
    }
  } else {
    interleave<2>(rows, row_bytes, row_bytes, panel);
  }
}

}  // namespace

void pack_panels(const Stored& stored, const byte* rows, Int count, byte* panels, Scratch& scratch) {
  Int row_bytes = stored.row_bytes;
  for (Int row = 0; row < count; row += PANEL) {
    const byte* whole = rows + row * row_bytes;
    if (count - row < PANEL) {
      byte* padded = scratch.take<byte>(PANEL * row_bytes);
      std::fill(std::copy_n(whole, (count - row) * row_bytes, padded), padded + PANEL * row_bytes, 0);
      whole = padded;
    }
    with_type(stored.type, [&]<int TYPE>() { pack<TYPE>(whole, row_bytes, panels + row * row_bytes); });
  }
}

void read_panels(Reader& reader, const Stored& stored, Int first, Int count, byte* panels, Scratch& scratch) {
  byte* rows = scratch.take<byte>(count * stored.row_bytes);
  reader.read(stored.extent(first, count), rows);
  pack_panels(stored, rows, count, panels, scratch);
}

void Load::run(Machine& machine) const {
  const Stored& stored = weights.stored;
  machine.pool.for_each(divide_up(stored.rows, STRIP), [&](Int strip, Scratch& scratch) {
    Int first = strip * STRIP, count = std::min<Int>(STRIP, stored.rows - first);
    read_panels(machine.reader, stored, first, count, weights.panels + first * stored.row_bytes, scratch);
  });
}
