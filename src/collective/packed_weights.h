// The shared weights and one rank's residual, together in 32 bits a value.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

// One tensor's. A rank's own weights start from `shared + lead * residual`, rounded to their dtype,
// and what they differ from that by is the update.
//
// Both are integers, times a power of two for each group of values. The shared weights have 24
// bits, which is as fine as float32 is for the largest in the group, and the residual has 8.
//
// The methods work on `count` values from `first`, which is a multiple of kGroup. `weights` points
// to as many of the rank's own. Threads may call them at once for different values.
class PackedWeights {
 public:
  static constexpr size_t kGroup = 256;
  static constexpr float kLeadUnit = 1.0F / 128;

  struct Group {
    int8_t shared_exponent = 0;
    int8_t residual_exponent = 0;
    uint8_t lead = 0;  // in kLeadUnit
  };

  // The dtype is float32, float16 or bfloat16.
  PackedWeights(DType dtype, size_t count);

  // Takes the weights as the shared ones. Gives false if one is not finite.
  [[nodiscard]] bool share(size_t first, size_t count, const void* weights);

  // Multiplies the residual by `keep`, adds the update, and sets the weights to their new start.
  // Gives the update's energy, or NaN if a group had a value that is not finite. The update of such
  // a group is dropped.
  double collect(size_t first, size_t count, void* weights, float keep, uint8_t lead);

  // Adds to the shared weights and to the residual, and moves the weights as far as their start.
  // Gives the energy of the new residual.
  double add(size_t first, void* weights, std::span<const float> to_shared,
               std::span<const float> to_residual);

  // Sets the weights to the shared ones, and so the lead to 0.
  void rejoin(size_t first, size_t count, void* weights);

  void read_residual(size_t first, std::span<float> out) const;

  // For saving and loading. Any words are valid, and any group for which `is_valid` holds.
  std::span<int32_t> words() { return words_; }
  std::span<Group> groups() { return groups_; }
  std::span<const int32_t> words() const { return words_; }
  std::span<const Group> groups() const { return groups_; }
  static bool is_valid(const Group& group);

 private:
  using Floats = std::array<float, kGroup>;
  // Up to one group's values, at `offset` from the first that a call works on.
  struct Span {
    size_t group;
    size_t offset;
    size_t count;
  };

  template <class Visit>
  static void for_each_group(size_t first, size_t count, const Visit& visit);

  void unpack(const Span& span, Floats& shared, Floats& residual) const;
  void pack(const Span& span, const Floats& shared, const Floats& residual);
  void compute_start(const Span& span, Floats& start) const;
  void read(const Span& span, const void* weights, Floats& out) const;
  void write(const Span& span, Floats& values, void* weights) const;

  DType dtype_;
  std::vector<int32_t> words_;  // pairs of the shared weight and the residual
  std::vector<Group> groups_;
};

}  // namespace shoestring
