// Which rank owns each of Shampoo's blocks. The result is the same on every machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "shoestring/blocking.h"

namespace shoestring::placement {

enum class Method : uint8_t {
  kBalanced,  // all costs at once
  kGreedy,    // Meta's: the largest block first, to the rank with the fewest bytes
  kExact,     // the least worst ratio to a lower bound, for at most 20 blocks
};

// Takes "balanced", "greedy" or "exact". Throws Error.
Method parse_method(std::string_view name);

struct Load {
  uint64_t bytes = 0;  // of updates, each block's rounded up to 64
  uint64_t work = 0;   // the sum of the cubes of the blocks' sides, as a refresh takes
  uint64_t state = 0;  // in bytes

  bool operator==(const Load&) const = default;
};

struct Parameter {
  Shape shape;
  // A block's state is two square matrices for each of its sides, and this many arrays of its own
  // shape.
  uint64_t copies = 2;
};

struct PlaceOptions {
  Blocking blocking{};
  Method method = Method::kBalanced;
  DType dtype = DType::kFloat32;  // of the state and the updates
  // On each rank's state. With `all_sides`, the limit is then the largest that fits, from
  // `blocking.limit` to 16. Without, the limit falls to a quarter at most; then `width` does, from
  // the limit; and then the state is compact, with a width down to 16.
  std::optional<uint64_t> budget{};
  // A block's sides are its axes that have a factor. Unless this is set, an axis is no side if it
  // is over twice as long as the others' product, so that state stays in proportion.
  bool all_sides = true;
  // If set, a parameter's longest axis is no side, and its others are cut at this length.
  std::optional<uint64_t> width{};
  bool is_compact = false;  // whether the arrays of a block's own shape take two bytes a value
};

struct PlacedBlock : Block {
  size_t parameter;
  size_t owner;
  std::vector<size_t> sides;
};

struct Placement {
  uint64_t limit;
  std::optional<uint64_t> width;
  bool is_compact;
  std::vector<Shape> merged;  // each parameter's shape, which its blocks are cut from
  std::vector<PlacedBlock> blocks;
  std::vector<Load> loads;  // by rank
  Load bound;               // no placement of these blocks has a largest load below this
};

// Throws BudgetTooSmall; Unsupported past kMaxBlocks, 65,536 ranks or a limit of 65,536; and Error.
Placement place(const std::vector<Parameter>& parameters, size_t ranks,
                const PlaceOptions& options = {});

// The owner of each item, by one cost alone. Throws as `place` does.
std::vector<size_t> assign(const std::vector<uint64_t>& costs, size_t ranks, Method method);

}  // namespace shoestring::placement
