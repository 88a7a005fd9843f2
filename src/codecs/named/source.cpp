#include "codecs/named/source.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "base/parallel.h"
#include "codecs/arithmetic.h"

namespace shoestring {

Layout layout_of(const Tensor& tensor, Variant variant, std::optional<size_t> selected) {
  const size_t count = selected.value_or(count_values(tensor.dtype, tensor.shape));
  const size_t row_length =
      selected || tensor.shape.empty() ? count : count_values(tensor.dtype, {tensor.shape.back()});
  return {value_type(tensor.dtype), count, std::max<size_t>(row_length, 1), variant};
}

const void* Source::Cursor::values(size_t first, size_t count) {
  if (source_.positions == nullptr) {
    reader_.read({0, first, count});
  } else {
    reader_.gather(source_.positions->data() + first, count);
  }
  return reader_.goal;
}

const float* Source::Cursor::differences(size_t first, size_t count) {
  const void* goal = values(first, count);
  const Reference& reference = source_.update.reference;
  float* out = differences_.data();
  if (reference.dtype == DType::kFloat64) {
    for (size_t i = 0; i < count; ++i) {
      const double difference = load<double>(goal, i) - load<double>(reader_.base, i);
      const double size = std::clamp<double>(std::abs(difference), FLT_TRUE_MIN, FLT_MAX);
      out[i] = static_cast<float>(difference == 0 ? difference : std::copysign(size, difference));
    }
    return out;
  }
  const auto* to = as_real<float>(reference.dtype, goal, count, goal_scratch_);
  if (!reference.base.present()) return to;
  write_differences({to, as_real<float>(reference.dtype, reader_.base, count, base_scratch_), 1},
                    count, out);
  if (source_.peak >= FLT_MAX) std::transform(out, out + count, out, saturate<float>);
  return out;
}

void Source::for_each_chunk(size_t length,
                            const std::function<void(Cursor&, size_t, size_t)>& visit) const {
  parallel_for(divide_up(layout.count, length), threads_for(layout.count, threads), [&](size_t i) {
    Cursor cursor(*this);
    visit(cursor, i * length, std::min((i + 1) * length, layout.count));
  });
}

std::vector<float> Source::sample(size_t size) const {
  Positions places(size < layout.count ? size : 0);
  for (size_t i = 0; i < places.size(); ++i) {
    // One from each stretch, at a place that falls in step with no row length.
    const double within = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
    const double stretch = static_cast<double>(layout.count) / static_cast<double>(size);
    const auto place = static_cast<size_t>((static_cast<double>(i) + within) * stretch);
    places[i] = std::min(place, layout.count - 1);
    if (positions != nullptr) places[i] = (*positions)[places[i]];
  }
  Source few = *this;
  if (size < layout.count) {
    few.positions = &places;
    few.layout.count = size;
  }
  std::vector<float> values(few.layout.count);
  few.for_each_block([&](const float* differences, size_t first, size_t count) {
    std::copy_n(differences, count, &values[first]);
  });
  return values;
}

}  // namespace shoestring
