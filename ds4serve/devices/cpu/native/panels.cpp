#include "panels.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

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

void read_rows(const Stored& stored, Int first, Int count, byte* out) {
  Int offset = stored.offset + first * stored.row_bytes, bytes = count * stored.row_bytes;
  for (Int done = 0; done < bytes;) {
    ssize_t got = pread(stored.descriptor, out + done, bytes - done, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      throw std::runtime_error(std::string(stored.path) + " has been truncated: it ends inside a tensor");
    } else if (int cause = errno; cause != EINTR) {
      throw std::system_error(cause, std::generic_category(), "can't read " + std::string(stored.path));
    }
  }
}

void read_panels(const Stored& stored, Int first, Int count, byte* panels, Scratch& scratch) {
  Int row_bytes = stored.row_bytes, padded = divide_up(count, PANEL) * PANEL;
  byte* rows = scratch.take<byte>(padded * row_bytes);
  read_rows(stored, first, count, rows);
  std::memset(rows + count * row_bytes, 0, (padded - count) * row_bytes);
  with_type(stored.type, [&]<int TYPE>() {
    for (Int row = 0; row < count; row += PANEL) {
      pack<TYPE>(rows + row * row_bytes, row_bytes, panels + row * row_bytes);
    }
  });
}

void Load::run(Machine& machine) const {
  const Stored& stored = weights.stored;
  machine.pool.for_each(divide_up(stored.rows, STRIP), [&](Int strip, Scratch& scratch) {
    Int first = strip * STRIP, count = std::min<Int>(STRIP, stored.rows - first);
    read_panels(stored, first, count, weights.panels + first * stored.row_bytes, scratch);
  });
}
