// Nearly all levels are 1, which a Rice code cannot say in under a bit. So the higher ones are a
// sparse list of their own among the nonzeros.
#include "codecs/auto/rice.h"

#include <array>
#include <cstdlib>

#include "kernels/rice_code.h"

namespace shoestring {

void write_rice(RangeEncoder& out, const Grid& grid, const Contexts& contexts) {
  const size_t count = grid.nonzeros();
  const Stops stops = Walk(grid.tile, contexts).find_stops(grid);
  const auto high_gaps = allocate<uint32_t>(count);
  const auto high_levels = allocate<uint32_t>(count);
  Bytes signs(divide_up(count, 8));
  size_t high = 0;
  for (size_t i = 0, next = 0; i < count; ++i) {
    const int32_t level = stops.levels[i];
    signs[i / 8] |= static_cast<uint8_t>((level < 0 ? 1U : 0U) << (i % 8));
    high_gaps[high] = static_cast<uint32_t>(i - next);
    high_levels[high] = static_cast<uint32_t>(std::abs(level) - 2);
    next = std::abs(level) > 1 ? i + 1 : next;
    high += std::abs(level) > 1 ? 1 : 0;
  }

  out.number(count - 1);
  out.number(high);
  write_rice_code(out, {stops.gaps.get(), count});
  write_rice_code(out, {high_gaps.get(), high});
  write_rice_code(out, {high_levels.get(), high});
  out.attach(std::move(signs));
}

Nonzeros read_rice(RangeDecoder& in, const Tile& tile, const Contexts& contexts,
                   Centroids centroids) {
  const size_t count = in.number(tile.count - 1) + 1;
  const size_t high = in.number(count);
  const Buffer<uint32_t> gaps = read_rice_code(in, count);
  const Buffer<uint32_t> high_gaps = read_rice_code(in, high);
  const Buffer<uint32_t> high_levels = read_rice_code(in, high);
  const ByteSpan signs = in.attached(divide_up(count, 8));

  Nonzeros nonzeros(count);
  Walk(tile, contexts).advance(gaps.get(), count, nonzeros.cells.get());
  // A table turns four sign bits at a time into four values of level 1.
  std::array<std::array<float, 4>, 16> ones{};
  for (size_t i = 0; i < 64; ++i)
    ones[i / 4][i % 4] = steps_of(1, ((i / 4) >> (i % 4)) % 2 != 0, centroids);
  for (size_t i = 0; i < count; i += 4)
    store(ones[(signs[i / 8] >> (i % 8)) % 16], &nonzeros.steps[i]);
  for (size_t i = 0, place = 0; i < high; ++i, ++place) {
    place += high_gaps[i];
    if (place >= count || high_levels[i] > kTopLevel - 2)
      throw_malformed("a level is out of range");
    float& steps = nonzeros.steps[place];
    steps =
        std::copysign(steps_of(static_cast<int32_t>(high_levels[i]) + 2, false, centroids), steps);
  }
  return nonzeros;
}

}  // namespace shoestring
