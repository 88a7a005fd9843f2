// Finding each tensor's twin in the base.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/values.h"
#include "packet/base.h"

namespace shoestring {

// What becomes of a tensor that has no twin of its name, dtype and shape in the base.
enum class MissingFromBase : uint8_t {
  kRefused,
  // It takes a twin of another size or under another prefix, if there is one that resembles it.
  // Otherwise it travels whole and exactly.
  kAdmitted,
  // The same, and even a twin of its name and layout must resemble it. For a base that is a guess.
  kSuspected,
};

// Each tensor's slot. Names are seen through wrappers, and a tensor whose name the base lacks takes
// the twin of one that it is tied to. Extra state has none. Throws WrongBase.
std::vector<std::optional<size_t>> find_twins(const Tensors& tensors, const IndexedBase& base,
                                              MissingFromBase missing);

// Whether differences from `base` are smaller than the values themselves, judged from a sample.
bool is_predicted_by(DType dtype, const Values& values, const Values& base, size_t size);

}  // namespace shoestring
