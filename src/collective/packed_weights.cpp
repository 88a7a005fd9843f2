#include "collective/packed_weights.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "collective/gauge.h"
#include "kernels/convert.h"
#include "kernels/pairs.h"

namespace shoestring {
namespace {

constexpr int kLeastExponent = -126;
constexpr int kMostPeakExponent = 100;  // so that no sum in a round overflows

float power_of_two(int exponent) {
  return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

// Values that have been rounded once keep their exponent, and so never change a second time.
int8_t exponent_for(const float* values, size_t count, int bits) {
  const int peak = std::min(peak_exponent(values, count), kMostPeakExponent);
  return static_cast<int8_t>(std::max(peak - (bits - 1), kLeastExponent));
}

}  // namespace

PackedWeights::PackedWeights(DType dtype, size_t count)
    : dtype_(dtype), words_(count), groups_(divide_up(count, kGroup)), leads_(groups_.size()) {}

template <class Visit>
void PackedWeights::for_each_group(size_t first, size_t count, const Visit& visit) {
  for (size_t offset = 0; offset < count; offset += kGroup)
    visit(Span{(first + offset) / kGroup, offset, std::min(kGroup, count - offset)});
}

bool PackedWeights::share(size_t first, size_t count, const void* weights) {
  bool is_finite = true;
  for_each_group(first, count, [&](const Span& span) {
    Floats shared;
    read(span, weights, shared);
    is_finite &= peak_exponent(shared.data(), span.count) <= kMostPeakExponent;
    if (is_finite) pack(span, shared, {});
  });
  return is_finite;
}

double PackedWeights::collect(size_t first, size_t count, void* weights, float keep, uint8_t lead) {
  double energy = 0;
  for_each_group(first, count, [&](const Span& span) {
    Floats update;
    Floats start;
    read(span, weights, update);
    compute_start(span, start);
    for (size_t i = 0; i < span.count; ++i) update[i] -= start[i];
    if (peak_exponent(update.data(), span.count) > kMostPeakExponent) {
      energy = NAN;
      update = {};
    }
    energy += energy_of({update.data(), span.count});

    Floats shared;
    Floats residual;
    unpack(span, shared, residual);
    for (size_t i = 0; i < span.count; ++i) residual[i] = (keep * residual[i]) + update[i];
    pack(span, shared, residual);
    leads_[span.group] = lead;
    compute_start(span, start);
    write(span, start, weights);
  });
  return energy;
}

double PackedWeights::add(size_t first, void* weights, std::span<const float> to_shared, float keep,
                          std::span<const float> to_residual) {
  double energy = 0;
  for_each_group(first, to_shared.size(), [&](const Span& span) {
    Floats own;
    Floats start;
    read(span, weights, own);
    compute_start(span, start);
    for (size_t i = 0; i < span.count; ++i) own[i] -= start[i];

    Floats shared;
    Floats residual;
    unpack(span, shared, residual);
    for (size_t i = 0; i < span.count; ++i) shared[i] += to_shared[span.offset + i];
    for (size_t i = 0; i < span.count; ++i)
      residual[i] = (keep * residual[i]) + to_residual[span.offset + i];
    energy += energy_of({residual.data(), span.count});
    pack(span, shared, residual);

    // A weight that is not finite stays as it is, for `collect` to find.
    if (peak_exponent(own.data(), span.count) > kMostPeakExponent) return;
    compute_start(span, start);
    for (size_t i = 0; i < span.count; ++i) own[i] += start[i];
    write(span, own, weights);
  });
  return energy;
}

void PackedWeights::drop_update(size_t first, size_t count, void* weights) const {
  for_each_group(first, count, [&](const Span& span) {
    Floats start;
    compute_start(span, start);
    write(span, start, weights);
  });
}

void PackedWeights::read_values(const void* weights, const SyncValues<float>& values) const {
  for_each_group(0, size(), [&](const Span& span) {
    Floats first;
    Floats second;
    unpack(span, first, second);
    std::copy_n(first.begin(), span.count, &values.shared[span.offset]);
    std::copy_n(second.begin(), span.count, &values.residual[span.offset]);
    read(span, weights, first);
    compute_start(span, second);
    for (size_t i = 0; i < span.count; ++i) values.update[span.offset + i] = first[i] - second[i];
  });
}

void PackedWeights::write_values(void* weights, const SyncValues<const float>& values) {
  for_each_group(0, size(), [&](const Span& span) {
    Floats shared;
    Floats residual;
    std::copy_n(&values.shared[span.offset], span.count, shared.begin());
    std::copy_n(&values.residual[span.offset], span.count, residual.begin());
    pack(span, shared, residual);

    Floats own;
    Floats start;
    read(span, weights, own);
    compute_start(span, start);
    for (size_t i = 0; i < span.count; ++i) {
      const float update = values.update[span.offset + i];
      if (own[i] - start[i] != update) own[i] = start[i] + update;
    }
    write(span, own, weights);
  });
}

void PackedWeights::read_residual(size_t first, std::span<float> out) const {
  for_each_group(first, out.size(), [&](const Span& span) {
    const float unit = power_of_two(groups_[span.group].residual_exponent);
    mix_pairs(&words_[span.group * kGroup], {0, unit}, span.count, &out[span.offset]);
  });
}

void PackedWeights::unpack(const Span& span, Floats& shared, Floats& residual) const {
  const float unit = power_of_two(groups_[span.group].shared_exponent);
  mix_pairs(&words_[span.group * kGroup], {unit, 0}, span.count, shared.data());
  read_residual(span.group * kGroup, {residual.data(), span.count});
}

void PackedWeights::pack(const Span& span, const Floats& shared, const Floats& residual) {
  Group& group = groups_[span.group];
  group.shared_exponent = exponent_for(shared.data(), span.count, kFineBits);
  group.residual_exponent = exponent_for(residual.data(), span.count, kCoarseBits);
  const PairScales scales{power_of_two(-group.shared_exponent),
                          power_of_two(-group.residual_exponent)};
  write_pairs(shared.data(), residual.data(), scales, span.count, &words_[span.group * kGroup]);
}

void PackedWeights::compute_start(const Span& span, Floats& start) const {
  const Group& group = groups_[span.group];
  const float unit = power_of_two(group.shared_exponent);
  const float lead_unit =
      static_cast<float>(leads_[span.group]) / kWholeLead * power_of_two(group.residual_exponent);
  mix_pairs(&words_[span.group * kGroup], {unit, lead_unit}, span.count, start.data());
  if (dtype_ == DType::kFloat32) return;
  std::array<uint16_t, kGroup> narrowed;
  write({span.group, 0, span.count}, start, narrowed.data());
  widen(dtype_, narrowed.data(), span.count, start.data());
}

void PackedWeights::read(const Span& span, const void* weights, Floats& out) const {
  const uint8_t* own = static_cast<const uint8_t*>(weights) + (span.offset * size_of(dtype_));
  if (dtype_ == DType::kFloat32) {
    std::memcpy(out.data(), own, span.count * sizeof(float));
  } else {
    widen(dtype_, own, span.count, out.data());
  }
}

void PackedWeights::write(const Span& span, Floats& values, void* weights) const {
  uint8_t* own = static_cast<uint8_t*>(weights) + (span.offset * size_of(dtype_));
  if (dtype_ == DType::kFloat32) {
    std::memcpy(own, values.data(), span.count * sizeof(float));
    return;
  }
  const auto most = static_cast<float>(traits(dtype_).format.max);
  for (size_t i = 0; i < span.count; ++i) values[i] = std::min(std::max(values[i], -most), most);
  narrow(dtype_, values.data(), span.count, own);
}

}  // namespace shoestring
