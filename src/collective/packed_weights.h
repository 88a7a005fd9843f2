// The shared weights and one rank's residual, together in 32 bits a value.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoestring/sync.h"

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
  static constexpr uint8_t kWholeLead = 128;

  // The dtype is float32, float16 or bfloat16.
  PackedWeights(DType dtype, size_t count);

  // Takes the weights as the shared ones. Gives false if one is not finite.
  [[nodiscard]] bool share(size_t first, size_t count, const void* weights);

  // Multiplies the residual by `keep`, adds the update, and sets the weights to their new start.
  // Gives the update's energy, or NaN if a group had a value that is not finite. The update of such
  // a group is dropped.
  double collect(size_t first, size_t count, void* weights, float keep, uint8_t lead);

  // Adds to the shared weights, and to the residual times `keep`, and moves the weights as far as
  // their start. Gives the energy of the new residual.
  double add(size_t first, void* weights, std::span<const float> to_shared, float keep,
             std::span<const float> to_residual);

  // Sets the weights to their start.
  void drop_update(size_t first, size_t count, void* weights) const;

  void read_residual(size_t first, std::span<float> out) const;

  // These are for the whole tensor, and do as those of Sync.
  void read_values(const void* weights, const SyncValues<float>& values) const;
  void write_values(void* weights, const SyncValues<const float>& values);

  size_t size() const { return words_.size(); }
  // One for each group, up to kWholeLead.
  std::span<uint8_t> leads() { return leads_; }
  std::span<const uint8_t> leads() const { return leads_; }

 private:
  struct Group {
    int8_t shared_exponent = 0;
    int8_t residual_exponent = 0;
  };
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
  Bytes leads_;
};

}  // namespace shoestring
