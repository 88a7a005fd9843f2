#include "policy/roles.h"

#include <algorithm>
#include <array>

#include "base/dtype.h"
#include "base/names.h"
#include "base/text.h"
#include "codecs/arithmetic.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

bool is_named_as_statistic(std::string_view name) {
  constexpr std::array<std::string_view, 5> kEndings = {
      "running_mean", "running_var", "num_batches_tracked", "moving_mean", "moving_variance"};
  return std::ranges::any_of(kEndings, [&](std::string_view end) { return name.ends_with(end); });
}

// As the items of a list are, here and in Flower's records.
bool is_numbered(const Tensor& tensor) {
  return !tensor.name.empty() && tensor.name.find_first_not_of("0123456789") == std::string::npos;
}

template <class Real>
bool has_negative(const Tensor& vector) {
  const Values values(vector);
  std::array<Block, 2> scratch;
  for (size_t first = 0; first < vector.size(); first += kBlock) {
    const size_t count = std::min<size_t>(kBlock, vector.size() - first);
    const Real* reals =
        as_real<Real>(vector.dtype, values.read(first, count, scratch[0]), count, scratch[1]);
    if (std::any_of(reals, reals + count, [](Real value) { return value < 0; })) return true;
  }
  return false;
}

// A state dict that has lost its names still shows a BatchNorm as two vectors and then a counter.
bool is_batch_norm(const Tensor& mean, const Tensor& variance, const Tensor& counter) {
  return is_float(mean.dtype) && mean.shape.size() == 1 && have_same_layout(mean, variance) &&
         counter.dtype == DType::kInt64 && counter.shape.empty() && !variance.positions &&
         !with_real(mean.dtype, [&]<class Real>(Real) { return has_negative<Real>(variance); });
}

}  // namespace

std::vector<Role> assign_roles(const Roles& roles, const Tensors& tensors,
                               const IndexedBase* base) {
  const std::vector<Tensor>& items = tensors.items;
  std::vector<Role> assigned(items.size(), Role::kParameter);
  if (const auto* role = std::get_if<Role>(&roles)) {
    std::ranges::fill(assigned, *role);
    return assigned;
  }

  for (size_t i = 0; i < items.size(); ++i) {
    if (is_named_as_statistic(items[i].name)) assigned[i] = Role::kBuffer;
    if (is_numbered(items[i]) && i >= 2 && is_batch_norm(items[i - 2], items[i - 1], items[i])) {
      assigned[i - 2] = assigned[i - 1] = assigned[i] = Role::kBuffer;
    }
  }
  NameIndex index = index_names(tensors);
  // A role may be given under a name that differs from its tensor's by wrappers.
  for (size_t i = 0; !std::get<0>(roles).empty() && i < items.size(); ++i)
    index.emplace(strip_wrappers(items[i].name), i);
  for (const auto& [name, role] : std::get<0>(roles)) {
    const auto found = index.find(index.contains(name) ? name : strip_wrappers(name));
    if (found != index.end()) {
      assigned[found->second] = role;
    } else if (!base || !base->find(name)) {
      throw Error("unknown name: roles mentions " + quote(name) + ", but there is no such tensor");
    }
  }
  return assigned;
}

std::vector<Role> default_roles(const Tensors& tensors) {
  return assign_roles({}, checked(tensors), nullptr);
}

bool is_given(const Roles& roles, const std::string& name) {
  return std::holds_alternative<Role>(roles) || std::get<0>(roles).contains(name);
}

}  // namespace shoestring
