// One tensor as an encoder sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "base/values.h"
#include "codecs/tiling.h"
#include "shoestring/tensor.h"

namespace shoestring {

// What a codec is given, where that is not a tensor's values and its base's.
struct Domain {
  bool ignores_base = false;  // the base is taken to be absent
  // If set, they are logarithms, and this many sixteenths are taken off those of the values.
  std::optional<int16_t> log_offset{};

  bool is_plain() const { return !ignores_base && !log_offset; }
  float offset() const { return static_cast<float>(log_offset.value_or(0)) / 16; }
};

// What both ends know about a tensor before its values are coded.
struct Reference {
  DType dtype = DType::kFloat32;  // of the values, so never complex
  Values base{};
  bool nonnegative = false;  // the decoded tensor has no value below zero
  Domain domain{};
};

// The reference as the codec sees it, whose own domain is plain.
Reference in_domain(Reference reference);

// Scattered values of a tile, each at a place of its own. A Sink gets at most kBlock at a time.
struct Changes {
  size_t count;
  const size_t* positions;  // in the tensor
  const void* values;
  const void* base;
  bool are_listed = false;  // the sender picked each, even one that it leaves as the base
};

struct Update {
  Reference reference{};
  Values values{};
  Values residual{};           // left unsent by earlier packets, as Reals
  bool prefers_speed = false;  // speed is worth a few percent of the bytes
  bool is_checked = false;     // lossless tiles with a base carry a hash of their result
  bool finite = true;          // the values and the base both are
  // Is shown what the lossless codec changes, if that lists it. Threads call it at once.
  std::function<void(const Tile&, const Changes&)> on_list{};
};

// Reads an Update a block at a time. The pointers hold until the next call.
class UpdateReader {
 public:
  explicit UpdateReader(const Update& update) : update_(update) {}

  void read(const Run& run);
  void gather(const size_t* positions, size_t count);

  const void* values = nullptr;
  const void* base = nullptr;
  // What the receiver should end up with: the values plus the residual, rounded to the dtype. What
  // the dtype cannot express yet is not worth bytes, and stays in the residual.
  const void* goal = nullptr;

 private:
  void add_residual(const void* residual, size_t count);

  const Update& update_;
  Block values_scratch_;
  Block base_scratch_;
  Block residual_scratch_;
  Block goal_scratch_;
};

}  // namespace shoestring
