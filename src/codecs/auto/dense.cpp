#include "codecs/auto/dense.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/select.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

constexpr int kMaxTables = 32;

// The contexts that have tables. Those beyond either end share that end's.
struct Span {
  int lowest;
  int tables;
};

Span choose_span(const Contexts& contexts) {
  // A table costs more than it saves on fewer values than this.
  constexpr uint32_t kFewestValues = 1000;

  const std::vector<uint32_t> rows = contexts.rows.sizes();
  const std::vector<uint32_t> columns = contexts.columns.sizes();
  std::array<uint32_t, (2 * kMaxScore) + 1> values{};
  for (size_t row = 0; row < rows.size(); ++row) {
    for (size_t column = 0; column < columns.size(); ++column) {
      const int context = contexts.rows.scores[row] + contexts.columns.scores[column];
      values[static_cast<size_t>(context)] += rows[row] * columns[column];
    }
  }
  size_t low = 0;
  size_t high = values.size() - 1;
  for (; low < high && values[low] < kFewestValues; ++low) values[low + 1] += values[low];
  for (; low < high && values[high] < kFewestValues; --high) values[high - 1] += values[high];
  const int tables = std::min(static_cast<int>(high - low) + 1, kMaxTables);
  return {static_cast<int>(high) + 1 - tables, tables};
}

// The table of each value.
Buffer<uint8_t> assign_tables(const Tile& tile, const Contexts& contexts, Span span) {
  const std::vector<int>& row_scores = contexts.rows.scores;
  std::vector<uint8_t> by_row_class(row_scores.size() * tile.width);
  auto next = by_row_class.begin();
  for (const int row_score : row_scores) {
    for (const uint8_t column_class : contexts.columns.of_line) {
      const int context = row_score + contexts.columns.scores[column_class];
      *next++ = static_cast<uint8_t>(std::clamp(context - span.lowest, 0, span.tables - 1));
    }
  }
  auto tables = allocate<uint8_t>(tile.rows() * tile.width);
  for (size_t row = 0; row < tile.rows(); ++row) {
    std::memcpy(&tables[row * tile.width], &by_row_class[contexts.rows.of_line[row] * tile.width],
                tile.width);
  }
  return tables;
}

// A large level is its bucket's lowest plus this many raw bits.
int low_bit_count(int32_t bucket) { return bucket == kLastBucket ? 0 : (bucket / 4) - 1; }

Buffer<uint8_t> read_tokens(RangeDecoder& in, const Tile& tile, const Contexts& contexts) {
  const auto lowest = static_cast<int>(in.number(size_t{2} * kMaxScore));
  const size_t tables = in.number(kMaxTables - 1) + 1;
  auto tokens = allocate<uint8_t>(tile.count);
  read_symbols(in, kTokenCount, tables,
               assign_tables(tile, contexts, {lowest, static_cast<int>(tables)}).get(), tile.count,
               tokens.get());
  return tokens;
}

}  // namespace

void write_dense(RangeEncoder& out, const Grid& grid, const Contexts& contexts) {
  const Span span = choose_span(contexts);
  out.number(static_cast<uint64_t>(span.lowest));
  out.number(static_cast<uint64_t>(span.tables - 1));
  const Buffer<uint8_t> tables = assign_tables(grid.tile, contexts, span);
  const std::vector<Counts> counts = count_symbols(grid.tokens.get(), tables.get(), grid.tile.count,
                                                   static_cast<size_t>(span.tables));
  write_symbols(out, counts, grid.tokens.get(), tables.get(), grid.tile.count);

  BitWriter low_bits(grid.large.size() * 24);
  for (const int32_t level : grid.large) {
    const int count = low_bit_count(bucket_of_level(level));
    low_bits.put(static_cast<uint32_t>(level) & ((1U << count) - 1), count);
  }
  out.section(low_bits.finish());
}

DenseReader::DenseReader(RangeDecoder& in, const Tile& tile, const Contexts& contexts,
                         Centroids centroids)
    : tokens_(read_tokens(in, tile, contexts)), low_bits_(in.section()), centroids_(centroids) {}

void DenseReader::read(const Run& run, float* steps) {
  const uint8_t* tokens = tokens_.get() + run.offset;
  dequantize(tokens, run.count, centroids_, steps);

  std::array<uint32_t, kBlock> places;
  const size_t large = find_above(tokens, run.count, kFirstLargeToken - 1, places.data());
  for (const uint32_t place : std::span(places).first(large)) {
    const int32_t bucket = bucket_of_token(tokens[place]);
    const int count = low_bit_count(bucket);
    const int32_t level = bucket == kLastBucket ? kTopLevel
                                                : ((4 + (bucket % 4)) << count) +
                                                      static_cast<int32_t>(low_bits_.get(count));
    steps[place] = steps_of(level, is_negative(tokens[place]), centroids_);
  }
}

}  // namespace shoestring
