// The values that a named codec is given: all of a tensor's, or those at some positions.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "codecs/codec.h"

namespace shoestring {

// What both ends know of the values.
struct Layout {
  DType dtype = DType::kFloat32;  // never complex
  size_t count = 0;
  size_t row_length = 1;  // along the last axis; a selection is one row
  Variant variant = Variant::kUsual;

  bool is_upstream() const { return variant == Variant::kUpstream; }
};

// For the whole tensor, or with `selected` for that many of its values.
Layout layout_of(const Tensor& tensor, Variant variant, std::optional<size_t> selected = {});

class Source {
 public:
  // Threads share the values in chunks, so that sums do not depend on their number.
  static constexpr size_t kChunk = size_t{1} << 18;

  // The update must be finite, unless only its `values` are read.
  const Update& update;
  const Positions* positions;  // or nullptr for all
  Layout layout;
  double peak;  // no difference is larger
  int threads;

  // Reads at most kBlock at a time. A pointer holds until the next call.
  class Cursor {
   public:
    explicit Cursor(const Source& source) : source_(source), reader_(source.update) {}

    const void* values(size_t first, size_t count);
    // Differences that float32 cannot hold become its largest or its smallest.
    const float* differences(size_t first, size_t count);

   private:
    const Source& source_;
    UpdateReader reader_;
    Block goal_scratch_;
    Block base_scratch_;
    alignas(64) std::array<float, kBlock> differences_;
  };

  // Calls `visit(cursor, first, end)` on threads, for stretches of `length` that cover all values.
  void for_each_chunk(size_t length,
                      const std::function<void(Cursor&, size_t, size_t)>& visit) const;

  // Calls `visit(differences, first, count)` on threads.
  template <class Visit>
  void for_each_block(const Visit& visit) const {
    for_each_chunk(kChunk, [&](Cursor& cursor, size_t first, size_t end) {
      for (; first < end; first += kBlock) {
        const size_t count = std::min(kBlock, end - first);
        visit(cursor.differences(first, count), first, count);
      }
    });
  }

  // Merges what `summarise(differences, count)` gives for each block, in a fixed order.
  template <class Summarise>
  auto summary(const Summarise& summarise) const {
    using Summary = decltype(summarise(nullptr, 0));
    std::vector<Summary> chunks(divide_up(layout.count, kChunk));
    for_each_block([&](const float* differences, size_t first, size_t count) {
      chunks[first / kChunk].merge(summarise(differences, count));
    });
    Summary all{};
    for (const Summary& chunk : chunks) all.merge(chunk);
    return all;
  }

  // All differences if there are at most `size`, and otherwise that many from all over.
  std::vector<float> sample(size_t size) const;
};

}  // namespace shoestring
