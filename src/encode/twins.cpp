#include "encode/twins.h"

#include <algorithm>
#include <array>

#include "base/names.h"
#include "base/overlap.h"
#include "base/resizing.h"
#include "codecs/arithmetic.h"
#include "policy/optimizer_state.h"

namespace shoestring {
namespace {

using Twins = std::vector<std::optional<size_t>>;

// A head that was made anew for other classes has its old name, and nothing else in common. A
// moment has a use for its twin that its values do not show.
bool resembles(const Tensor& tensor, const Tensor& twin) {
  if (tensor.positions || tensor.dtype != twin.dtype || tensor.shape.size() != twin.shape.size())
    return false;
  const Shape common = common_shape(tensor.shape, twin.shape);
  const Tensor corner = crop(tensor, common);
  const bool is_little = corner.size() <= 1;  // to judge by, or to gain from
  if (is_little) return tensor.shape == twin.shape;
  return (is_moment(classify_state(tensor.name)) ||
          is_predicted_by(value_type(tensor.dtype), Values(corner), Values(crop(twin, common)),
                          count_values(tensor.dtype, common)));
}

// The ends of a name that start after one of its first dots, as "model." or "base_model.model."
// would leave them.
std::vector<std::string> tails_of(const std::string& name) {
  constexpr size_t kMostParts = 3;
  const std::string stripped = strip_wrappers(name);
  std::vector<std::string> tails;
  // In a checkpoint's companions, the prefix comes after the file's name.
  const size_t start = stripped.rfind('/') + 1;
  for (size_t dot = stripped.find('.', start);
       dot != std::string::npos && tails.size() < kMostParts; dot = stripped.find('.', dot + 1)) {
    tails.push_back(stripped.substr(0, start) + stripped.substr(dot + 1));
  }
  return tails;
}

void match_missing(const Tensors& tensors, const IndexedBase& base, Twins& twins) {
  std::vector<bool> is_taken(base.tensors().items.size());
  for (const std::optional<size_t> slot : twins) {
    if (slot) is_taken[*slot] = true;
  }
  NameIndex by_tail;
  for (size_t slot = 0; slot < base.size(); ++slot) {
    if (is_taken[slot]) continue;
    for (const std::string& tail : tails_of(base[slot].name)) by_tail.emplace(tail, slot);
  }

  for (size_t i = 0; i < twins.size(); ++i) {
    const Tensor& tensor = tensors.items[i];
    if (twins[i] || is_extra_state(tensor.name)) continue;
    std::vector<std::optional<size_t>> candidates{base.find(tensor.name)};
    if (const auto found = by_tail.find(strip_wrappers(tensor.name)); found != by_tail.end())
      candidates.emplace_back(found->second);
    for (const std::string& tail : tails_of(tensor.name)) candidates.push_back(base.find(tail));
    for (const std::optional<size_t> slot : candidates) {
      if (twins[i] || !slot || *slot >= base.size() || is_taken[*slot]) continue;
      if (!resembles(tensor, base[*slot])) continue;
      twins[i] = slot;
      is_taken[*slot] = true;
    }
  }
}

void follow_ties(const Tensors& tensors, const IndexedBase& base, MissingFromBase missing,
                 Twins& twins) {
  const std::vector<size_t> firsts = find_ties(tensors.items);
  Twins by_first(twins.size());
  for (size_t i = 0; i < twins.size(); ++i) {
    if (!by_first[firsts[i]]) by_first[firsts[i]] = twins[i];
  }
  for (size_t i = 0; i < twins.size() && !tensors.is_list; ++i) {
    const std::string& name = tensors.items[i].name;
    const bool may_follow = missing != MissingFromBase::kRefused || !base.find(name);
    if (!twins[i] && may_follow && !is_extra_state(name)) twins[i] = by_first[firsts[i]];
  }
}

}  // namespace

Twins find_twins(const Tensors& tensors, const IndexedBase& base, MissingFromBase missing) {
  base.check_form(tensors.is_list);
  Twins twins(tensors.items.size());
  const auto lacks_one = [&](size_t i) {
    return !twins[i] && !is_extra_state(tensors.items[i].name);
  };
  bool is_complete = true;
  for (size_t i = 0; i < twins.size(); ++i) {
    if (lacks_one(i) && missing != MissingFromBase::kSuspected && base.has_twin(tensors.items[i]))
      twins[i] = base.find(tensors.items[i].name);
    is_complete = is_complete && !lacks_one(i);
  }
  if (is_complete) return twins;

  if (missing != MissingFromBase::kRefused) match_missing(tensors, base, twins);
  follow_ties(tensors, base, missing, twins);
  for (size_t i = 0; i < twins.size() && missing == MissingFromBase::kRefused; ++i) {
    if (lacks_one(i)) base.match(tensors.items[i]);  // which says what differs
  }
  return twins;
}

bool is_predicted_by(DType dtype, const Values& values, const Values& base, size_t size) {
  if (!is_float(dtype)) return true;  // The lossless codec sees for itself.
  const size_t count = std::min(size, kBlock);
  std::array<size_t, kBlock> positions{};
  for (size_t i = 0; i < count; ++i) positions[i] = scattered_index(i, count, size);

  return with_real(dtype, [&]<class Real>(Real) {
    std::array<Block, 4> scratch;
    const auto sample = [&](const Values& of, Block& raw, Block& wide) {
      return as_real<Real>(dtype, of.gather(positions.data(), count, raw), count, wide);
    };
    const Real* now = sample(values, scratch[0], scratch[1]);
    const Real* before = sample(base, scratch[2], scratch[3]);
    // Bits go by logarithms, so each value has one vote, however large it is.
    int votes = 0;
    for (size_t i = 0; i < count; ++i) {
      const Real difference = std::abs(now[i] - before[i]);
      votes += (difference < std::abs(now[i]) ? 1 : 0) - (difference > std::abs(now[i]) ? 1 : 0);
    }
    return votes >= 0;
  });
}

}  // namespace shoestring
