#include "exchange/extra_means.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <type_traits>

#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr size_t kMaxMebibytes = 64;

std::span<const Scalar> items_of(const Extra& extra) {
  const auto* list = std::get_if<std::vector<Scalar>>(&extra);
  return list != nullptr ? std::span(*list) : std::span(&std::get<Scalar>(extra), 1);
}

// About what the mean of an extra holds.
size_t nbytes_for(const std::string& name, const Extra& extra) {
  return 128 + (2 * name.size()) + (sizeof(double) * items_of(extra).size());
}

double number_of(const Scalar& scalar) {
  return std::visit(
      []<class T>(const T& value) {
        if constexpr (std::is_arithmetic_v<T>) return static_cast<double>(value);
        return 0.0;
      },
      scalar);
}

}  // namespace

void ExtraMeans::admit(const Extras& extras) const {
  size_t nbytes = nbytes_;
  for (const auto& [name, extra] : extras) {
    if (!names_.contains(name)) nbytes += nbytes_for(name, extra);
  }
  if (nbytes <= kMaxMebibytes << 20) return;
  throw Unsupported("the means of the extras would take over " + std::to_string(kMaxMebibytes) +
                    " MiB; send long lists as tensors");
}

void ExtraMeans::add(const Extras& extras, double weight) {
  for (const auto& [name, extra] : extras) {
    const bool is_list = !std::holds_alternative<Scalar>(extra);
    const std::span<const Scalar> items = items_of(extra);
    const auto [place, is_new] = names_.try_emplace(name, all_.size());
    if (is_new) {
      all_.push_back({name, is_list, std::vector<double>(items.size())});
      nbytes_ += nbytes_for(name, extra);
    }

    Running& running = all_[place->second];
    running.is_numeric =
        running.is_numeric && running.is_list == is_list && running.means.size() == items.size() &&
        std::ranges::none_of(
            items, [](const Scalar& item) { return std::holds_alternative<std::string>(item); });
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
