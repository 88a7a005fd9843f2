#include "aggregate/extra_means.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <type_traits>

#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Further names are left out. Refusing their packets would let one sender lock the others out.
constexpr size_t kMaxBytes = size_t{64} << 20;

double number_of(const Scalar& scalar) {
  return std::visit(
      []<class T>(const T& value) {
        if constexpr (std::is_arithmetic_v<T>) return static_cast<double>(value);
        return 0.0;
      },
      scalar);
}

std::span<const Scalar> items_of(const Extra& extra) {
  const auto* list = std::get_if<std::vector<Scalar>>(&extra);
  return list != nullptr ? std::span(*list) : std::span(&std::get<Scalar>(extra), 1);
}

bool is_list(const Extra& extra) { return !std::holds_alternative<Scalar>(extra); }

}  // namespace

void check_finite(const Extras& extras) {
  for (const auto& [name, extra] : extras) {
    for (const Scalar& item : items_of(extra)) {
      if (std::isfinite(number_of(item))) continue;
      throw NonFinite("extra " + quote(name) + " holds a NaN or an infinity, which would spoil " +
                      "its mean; skip this packet, or leave that extra out");
    }
  }
}

void ExtraMeans::enter(const std::string& name, const Extra& extra) {
  const size_t count = items_of(extra).size();
  const size_t nbytes = (2 * (sizeof(Running) + name.size())) + (sizeof(double) * count);
  if (nbytes_ + nbytes > kMaxBytes) return;
  if (names_.try_emplace(name, all_.size()).first->second < all_.size()) return;
  all_.push_back({name, is_list(extra), std::vector<double>(count)});
  nbytes_ += nbytes;
}

void ExtraMeans::add(const Extras& extras, double weight) {
  for (const auto& [name, extra] : extras) enter(name, extra);
  for (const auto& [name, extra] : extras) {
    const auto found = names_.find(name);
    if (found == names_.end()) continue;
    const std::span<const Scalar> items = items_of(extra);
    Running& running = all_[found->second];
    running.is_numeric = running.is_numeric && running.is_list == is_list(extra) &&
                         running.means.size() == items.size() &&
                         std::ranges::none_of(items, [](const Scalar& item) {
                           return std::holds_alternative<std::string>(item);
                         });
    if (!running.is_numeric) continue;
    running.weight += weight;
    for (size_t i = 0; i < items.size(); ++i)
      running.means[i] = std::lerp(running.means[i], number_of(items[i]), weight / running.weight);
  }
}

Extras ExtraMeans::means() const {
  Extras extras;
  for (const Running& running : all_) {
    if (!running.is_numeric) continue;
    const std::vector<Scalar> items(running.means.begin(), running.means.end());
    extras.emplace_back(running.name, running.is_list ? Extra(items) : Extra(items[0]));
  }
  return extras;
}

}  // namespace shoestring
