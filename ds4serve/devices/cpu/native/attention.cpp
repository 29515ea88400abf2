// Grouped-query attention over paged keys and values.
#include <algorithm>

#include "calls.h"
#include "operand.h"
#include "span.h"
#include "vectors.h"

namespace {

constexpr Int TILE_ROWS = 32;  // of one sequence, which share each span that is loaded

// Where a head's key or value lies, for a position of a row's sequence.
Half* locate(const KvCache& cache, const View& pages, const Rows& rows, Int row, Int head, Int position) {
  Int page = rows.page(row, position / cache.page_tokens);
  return pages.row<Half>(page) + (head * cache.page_tokens + position % cache.page_tokens) * cache.head_dim;
}

// The same for `count` positions.
void locate(const KvCache& cache, const View& pages, const Rows& rows, Int row, Int head, Int start, Int count,
            const Half** out) {
  for (Int i = 0; i < count;) {
    const Half* at = locate(cache, pages, rows, row, head, start + i);
    Int page_end = std::min(count, i + cache.page_tokens - (start + i) % cache.page_tokens);
    for (; i < page_end; i++, at += cache.head_dim) out[i] = at;
  }
}

}  // namespace

void RopeStore::run(Machine& machine) const {
  Int width = cache.head_dim, heads = qkv.columns / width - 2 * cache.heads;
  machine.pool.for_each(rows.count(), [&](Int row, Scratch& scratch) {
    Int position = rows.position(row);
    if (position < 0) return;
    Rotation rotation(frequencies, position, scratch);
    for (Int head = 0; head < heads; head++) rotation.turn(qkv.row(row) + head * width, width);
    float* key = scratch.take<float>(width);
    for (Int head = 0; head < cache.heads; head++) {
      std::copy_n(qkv.row(row) + (heads + head) * width, width, key);
      rotation.turn(key, width);
      to_halves(key, width, locate(cache, cache.keys, rows, row, head, position));
      const float* value = qkv.row(row) + (heads + cache.heads + head) * width;
      to_halves(value, width, locate(cache, cache.values, rows, row, head, position));
    }
  });
}

void Attention::run(Machine& machine) const {
  Int* starts = machine.shared.take<Int>(rows.count() + 1);
  Int tiles = 0;
  for (Int row = 0; row < rows.count(); row++) {
    Int first = tiles ? starts[tiles - 1] : 0;
    if (!tiles || row - first == TILE_ROWS || !rows.same_sequence(first, row)) starts[tiles++] = row;
  }
  starts[tiles] = rows.count();

  Int width = cache.head_dim, columns = queries.columns / cache.heads, sharing = columns / width;
  machine.pool.for_each(cache.heads * tiles, [&](Int index, Scratch& scratch) {
    Int head = index / tiles, first = starts[index % tiles], end = starts[index % tiles + 1];
    Span span(sharing, width, scratch);
    Attended results[TILE_ROWS];
    for (Int row = first; row < end; row++) results[row - first] = Attended(sharing, width, scratch);

    Int length = rows.position(end - 1) + 1;
    for (Int start = 0; start < length; start += SPAN) {
      Int count = std::min<Int>(SPAN, length - start);
      const Half* cached[SPAN];
      locate(cache, cache.keys, rows, first, head, start, count, cached);
      span.load_keys(cached, count);
      locate(cache, cache.values, rows, first, head, start, count, cached);
      span.load_values(cached, count);
      for (Int row = first; row < end; row++) {
        Int visible = std::min(count, rows.position(row) + 1 - start);
        if (visible > 0) span.attend(queries.row(row) + head * columns, scale, visible, results[row - first]);
      }
    }
    for (Int row = first; row < end; row++) {
      OperandRow target(out, row, head * columns);
      results[row - first].finish(target.floats);
      target.quantize(columns);
    }
  });
}
