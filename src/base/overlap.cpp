#include "base/overlap.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <tuple>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/tensor.h"
#include "base/values.h"

namespace shoestring {
namespace {

struct Axis {
  int64_t stride;  // in bytes
  int64_t length;

  bool operator==(const Axis&) const = default;
};

// Those longer than 1.
std::vector<Axis> axes_of(const Tensor& tensor) {
  const auto size = static_cast<int64_t>(size_of(tensor.dtype));
  std::vector<Axis> axes;
  int64_t row_major = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    const auto length = static_cast<int64_t>(tensor.shape[axis]);
    const int64_t stride = tensor.strides.empty() ? row_major : tensor.strides[axis];
    if (length > 1) axes.push_back({stride * size, length});
    row_major *= length;
  }
  return axes;
}

// Each tensor's first match among those with its key. A key of 0 matches nothing.
template <class Key, class Matches>
std::vector<size_t> find_firsts(std::span<const Tensor> tensors, const Key& key_of,
                                const Matches& matches) {
  // The cap on candidates keeps time linear when many tensors are nearly alike.
  constexpr size_t kMaxCandidates = 16;
  std::vector<std::pair<uint64_t, size_t>> keyed;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.size() == 0 || tensor.positions) continue;
    if (const uint64_t key = key_of(tensor); key != 0) keyed.emplace_back(key, i);
  }
  std::ranges::sort(keyed);

  std::vector<size_t> firsts(tensors.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  std::vector<size_t> candidates;
  for (uint64_t last_key = 0; const auto& [key, index] : keyed) {
    if (std::exchange(last_key, key) != key) candidates.clear();
    const Tensor& tensor = tensors[index];
    const auto first = std::ranges::find_if(
        candidates, [&](size_t candidate) { return matches(tensors[candidate], tensor); });
    if (first != candidates.end()) {
      firsts[index] = *first;
    } else if (candidates.size() < kMaxCandidates) {
      candidates.push_back(index);
    }
  }
  return firsts;
}

// A hash of the first values and the last, or 0 if the first are all alike and the last too.
uint64_t hash_ends(const Tensor& tensor) {
  const size_t values = count_values(tensor.dtype, tensor.shape);
  const size_t count = std::min<size_t>(values, 32);
  const size_t size = size_of(value_type(tensor.dtype));
  const size_t nbytes = count * size;
  Block ends;
  const Values all(tensor);
  all.copy(0, count, ends.data());
  all.copy(values - count, count, &ends.bytes[nbytes]);
  const bool is_constant = std::memcmp(ends.data(), &ends.bytes[size], (2 * nbytes) - size) == 0;
  return is_constant ? 0 : hash({ends.bytes.data(), 2 * nbytes});
}

}  // namespace

bool is_same_view(const Tensor& one, const Tensor& other) {
  return one.data == other.data && have_same_layout(one, other) && axes_of(one) == axes_of(other);
}

bool may_overlap_itself(const Tensor& tensor) {
  std::vector<Axis> axes = axes_of(tensor);
  for (Axis& axis : axes) axis.stride = std::abs(axis.stride);
  std::ranges::sort(axes, {}, &Axis::stride);
  auto reach = static_cast<int64_t>(size_of(tensor.dtype));
  for (const auto [stride, length] : axes) {
    if (stride < reach) return true;
    reach += stride * (length - 1);
  }
  return false;
}

std::vector<std::vector<size_t>> group_by_memory(std::span<const Tensor> tensors) {
  std::vector<std::tuple<intptr_t, intptr_t, size_t>> extents;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].size() == 0) continue;
    auto begin = reinterpret_cast<intptr_t>(tensors[i].data);
    intptr_t end = begin + static_cast<intptr_t>(size_of(tensors[i].dtype));
    for (const auto [stride, length] : axes_of(tensors[i])) {
      (stride < 0 ? begin : end) += stride * (length - 1);
    }
    extents.emplace_back(begin, end, i);
  }
  std::ranges::sort(extents);

  std::vector<std::vector<size_t>> groups;
  for (intptr_t reach = INTPTR_MIN; const auto& [begin, end, index] : extents) {
    if (begin >= reach) groups.emplace_back();
    groups.back().push_back(index);
    reach = std::max(reach, end);
  }
  for (std::vector<size_t>& group : groups) std::ranges::sort(group);
  return groups;
}

std::vector<size_t> find_first_views(std::span<const Tensor> tensors) {
  const auto address = [](const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data);
  };
  return find_firsts(tensors, address, is_same_view);
}

bool looks_constant(const Tensor& tensor) { return hash_ends(tensor) == 0; }

std::vector<size_t> find_ties(std::span<const Tensor> tensors) {
  const std::vector<size_t> views = find_first_views(tensors);
  std::vector<size_t> ties =
      find_firsts(tensors, hash_ends, [](const Tensor& one, const Tensor& other) {
        return is_same_view(one, other) ||
               (have_same_layout(one, other) &&
                are_equal(Values(one), Values(other), count_values(one.dtype, one.shape)));
      });
  for (size_t i = 0; i < ties.size(); ++i) ties[i] = ties[views[i]];
  return ties;
}

Tensors copy_of(const Tensors& tensors) {
  const std::vector<size_t> firsts = find_first_views(tensors.items);
  Tensors copy = allocate_tensors(tensors, firsts);
  for (size_t i = 0; i < copy.items.size(); ++i) {
    const Tensor& tensor = tensors.items[i];
    if (tensor.size() == 0 || firsts[i] != i) continue;
    Values(tensor).copy(0, count_values(tensor.dtype, tensor.shape), writable(copy.items[i]));
  }
  return copy;
}

}  // namespace shoestring
