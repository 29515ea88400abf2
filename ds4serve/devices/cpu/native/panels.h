// How weights lie in memory, and how they get there from the file.
//
// A panel is 16 rows, interleaved so that a SIMD lane is a row: two bytes of each row, then the next two of each, and
// so on (four for F32). A product then needs no sums across lanes, and adds up in the same order for any number of
// tokens. A block of odd size has its first byte interleaved alone. Nothing is widened, so panels are as large as the
// file's rows.
#pragma once

#include "arguments.h"
#include "scratch.h"

constexpr int PANEL = 16;
constexpr int STRIP = 4 * PANEL;  // the rows of one task

inline Int panel_bytes(const Stored& stored) { return divide_up(stored.rows, PANEL) * PANEL * stored.row_bytes; }

// Turns a strip's rows or fewer, as the file has them, into `panels`, and fills the last panel up with zeros.
void pack_panels(const Stored& stored, const byte* rows, Int count, byte* panels, Scratch& scratch);

// The same from the file, through the page cache. Throws `ReadError`.
void read_panels(Reader& reader, const Stored& stored, Int first, Int count, byte* panels, Scratch& scratch);
