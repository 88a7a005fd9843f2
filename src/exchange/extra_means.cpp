#include "exchange/extra_means.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <type_traits>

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

}  // namespace

void ExtraMeans::add(const Extras& extras, double weight) {
  for (const auto& [name, extra] : extras) {
    const auto* list = std::get_if<std::vector<Scalar>>(&extra);
    const auto items = list != nullptr ? std::span(*list) : std::span(&std::get<Scalar>(extra), 1);
    if (!names_.contains(name)) {
      const size_t nbytes = (2 * (sizeof(Running) + name.size())) + (sizeof(double) * items.size());
      if (nbytes_ + nbytes > kMaxBytes) continue;
      all_.push_back({name, list != nullptr, std::vector<double>(items.size())});
      names_.emplace(name, all_.size() - 1);
      nbytes_ += nbytes;
    }

    Running& running = all_[names_.at(name)];
    running.is_numeric = running.is_numeric && running.is_list == (list != nullptr) &&
                         running.means.size() == items.size() &&
                         std::ranges::none_of(items, [](const Scalar& item) {
                           return std::holds_alternative<std::string>(item);
                         });
    if (!running.is_numeric) continue;
    running.weight += weight;
    for (size_t i = 0; i < items.size(); ++i) {
      double& mean = running.means[i];
      const double value = number_of(items[i]);
      mean = std::isfinite(mean) && std::isfinite(value)
                 ? std::lerp(mean, value, weight / running.weight)
                 : mean + value;
    }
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
