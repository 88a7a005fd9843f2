// The weighted mean of many packets.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "shoestring/base.h"
#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Whose weights a value's sum is divided by.
enum class Divisor : uint8_t {
  kAll,      // every sender's; one that left a tensor of the base out counts as not changing it
  kTensor,   // those of the senders whose packets hold that tensor
  kElement,  // those of the senders that selected or changed that element; for integers, as kTensor
};

// Takes "all", "tensor" or "element". Throws Error.
Divisor parse_divisor(std::string_view name);

// Averages what `unpack` would give for each packet, in memory that does not grow with their
// number. Calls from several threads take turns.
class Aggregator {
 public:
  // Plain tensors are not copied: keep them alive and unchanged until the last `finish`.
  explicit Aggregator(const BaseRef& base = {}, Divisor divisor = Divisor::kAll,
                      const UnpackOptions& options = {});
  Aggregator(Aggregator&&) noexcept;
  Aggregator& operator=(Aggregator&&) noexcept;
  ~Aggregator();

  // Counts the whole packet, or throws and counts none of it. Without a base the first packet
  // sets the names, and later ones may have other names unless the divisor is kAll.
  //
  // Throws as `unpack` does; NonFinite if an extra, or a value that differs from the base, is not
  // finite; and Error for a negative or non-finite weight, an unknown or missing name, or another
  // dtype or shape.
  void add(ByteSpan packet, double weight = 1.0);

  // The base plus the weighted mean difference, or with no base the weighted mean. Integers are
  // rounded to nearest, ties to even. More packets may be added afterwards.
  //
  // Throws Error if the total weight is zero, and WrongBase if the base has changed.
  Tensors finish() const;

  // The weighted mean of each extra among the packets that have it, as doubles. Bools count as 0
  // and 1, and lists go item by item. Text, and lists whose lengths differ, are left out, and so
  // are new names once the means take 64 MiB.
  Extras extras() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoestring
