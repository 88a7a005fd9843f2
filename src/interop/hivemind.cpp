// hivemind's serialized tensors.

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "base/parallel.h"
#include "base/tensor.h"
#include "base/text.h"
#include "budget/survey.h"
#include "codecs/arithmetic.h"
#include "codecs/named/blockwise8.h"
#include "codecs/named/halves.h"
#include "interop/hivemind_message.h"
#include "policy/recipe.h"
#include "shoestring/error.h"
#include "shoestring/interop.h"

namespace shoestring {
namespace {

// One of hivemind's codecs, and how its message differs from our entry.
struct WireType {
  std::string_view name;        // of our codec
  bool is_half = false;         // its codes are float16
  bool scales_rows = false;     // its side information is for each row, and comes last
  bool sends_codebook = false;  // after its side information, though that codebook is fixed

  bool is_exact() const { return !find_codec(name).is_lossy; }
  const ValueCodec& codec() const { return find_codec(name).value_codec(); }
  bool takes(DType dtype) const {
    return is_exact() || dtype == DType::kFloat32 || dtype == DType::kFloat64 ||
           dtype == DType::kFloat16 || (dtype == DType::kBFloat16 && !is_half);
  }
};

// By hivemind's CompressionType.
constexpr std::array<WireType, 6> kWireTypes = {{
    {.name = "raw"},
    {.name = "meanstd16", .is_half = true, .scales_rows = true},
    {.name = "fp16", .is_half = true},
    {.name = "quantile8"},
    {.name = "uniform8"},
    {.name = "blockwise8", .sends_codebook = true},
}};

// Where the parts of a message's buffer lie. Counts, as int64, come first.
struct Parts {
  Parts(const WireType& type, const Layout& layout) {
    const size_t side_size = type.codec().side_size(layout);
    const size_t codes_size = type.codec().size(layout) - side_size;
    if (type.sends_codebook) counts.push_back(side_size / sizeof(float));
    if (!type.is_exact() && !type.is_half) counts.push_back(Codebook().size());
    side = type.scales_rows ? codes_size : counts.size() * sizeof(uint64_t);
    codebook = side + side_size;
    codes = type.scales_rows ? 0 : codebook + (type.sends_codebook ? sizeof(Codebook) : 0);
    size = std::max(codes + codes_size, codebook);
  }

  std::vector<uint64_t> counts;
  size_t side;
  size_t codebook;
  size_t codes;
  size_t size;
};

// Rounds to the dtype. NaN and Inf can be kept in the wide ones alone.
void store_floats(const float* values, size_t count, DType dtype, uint8_t* out) {
  if (size_of(dtype) >= sizeof(float)) {
    with_real(dtype,
              [&]<class Real>(Real) { std::copy_n(values, count, reinterpret_cast<Real*>(out)); });
  } else if (scan(values, values, count).finite) {
    write_scaled_halves(dtype, values, 1, count, out);
  } else {
    throw NonFinite("a lossy message of 16-bit values holds a NaN or an infinity");
  }
}

// hivemind restores a row in the tensor's own dtype, which for float32 is what the codec does.
void restore_rows(const Layout& layout, const uint8_t* side, const uint8_t* codes, uint8_t* out) {
  const size_t rows = layout.count / layout.row_length;
  for (size_t i = 0; i < layout.count; ++i) {
    const auto mean = load<float>(side, i / layout.row_length);
    const auto deviation = load<float>(side, rows + (i / layout.row_length));
    float value = 0;
    widen(DType::kFloat16, codes + (2 * i), 1, &value);
    if (layout.dtype == DType::kFloat64) {
      store((static_cast<double>(value) * deviation) + mean, out, i);
      continue;
    }
    value *= deviation;
    store_floats(&value, 1, layout.dtype, out + (2 * i));
    widen(layout.dtype, out + (2 * i), 1, &value);
    value += mean;
    store_floats(&value, 1, layout.dtype, out + (2 * i));
  }
}

void decode(const WireType& type, const Layout& layout, const Parts& parts, const uint8_t* buffer,
            uint8_t* out) {
  const uint8_t* side = buffer + parts.side;
  const uint8_t* codes = buffer + parts.codes;
  if (type.is_exact() || (type.is_half && !type.scales_rows && layout.dtype == DType::kFloat16)) {
    std::copy_n(codes, parts.size, out);
  } else if (type.scales_rows && layout.dtype != DType::kFloat32) {
    restore_rows(layout, side, codes, out);
  } else {
    const ValueReader read =
        type.sends_codebook ? blockwise_reader(load<Codebook>(buffer + parts.codebook), side, codes)
                            : type.codec().open(layout, side, codes);
    std::array<float, kBlock> values;
    for (size_t first = 0; first < layout.count; first += kBlock) {
      const size_t count = std::min(kBlock, layout.count - first);
      read(first, count, values.data());
      store_floats(values.data(), count, layout.dtype, out + (first * size_of(layout.dtype)));
    }
  }
}

}  // namespace

Bytes to_hivemind(const Tensor& tensor, std::string_view codec, const HivemindOptions& options) {
  const DefaultFloatMode mode;
  check_threads(options.threads);
  checked({{tensor}});
  if (tensor.positions) throw Unsupported("hivemind's messages cannot hold a sparse tensor");
  std::array<std::string_view, kWireTypes.size()> names;
  std::ranges::transform(kWireTypes, names.begin(), &WireType::name);
  size_t number = choose("hivemind codec", codec, names);
  if (!kWireTypes[number].takes(tensor.dtype)) number = 0;
  const WireType& type = kWireTypes[number];

  TensorJob job({.tensor = tensor}, {{value_type(tensor.dtype)}, Values(tensor)});
  job.recipe.codec = find_codec(type.name).id;
  if (!type.is_exact()) survey_jobs(std::array{&job}, Forecasts::kSkipped, options.threads);
  if (!job.update.finite)
    throw NonFinite("tensor " + quote(tensor.name) + " holds a NaN or an infinity; send it raw");
  if (job.survey.peak > FLT_MAX)
    throw Error("tensor " + quote(tensor.name) + " is beyond float32; send it raw");
  const Source source{job.update, nullptr, layout_of(tensor, Variant::kUpstream), job.survey.peak,
                      options.threads};

  const Parts parts(type, source.layout);
  const bool widens = type.is_exact() && tensor.dtype == DType::kBFloat16 && options.widen_bfloat16;
  Bytes buffer(widens ? 2 * parts.size : parts.size);
  if (widens) {
    source.for_each_block([&](const float* values, size_t first, size_t count) {
      std::memcpy(&buffer[first * sizeof(float)], values, count * sizeof(float));
    });
  } else {
    for (size_t i = 0; i < parts.counts.size(); ++i) store(parts.counts[i], buffer.data(), i);
    if (type.sends_codebook) store(dynamic_codebook(), &buffer[parts.codebook]);
    type.codec().encode(source, buffer.data() + parts.side, buffer.data() + parts.codes);
  }
  return write_hivemind_message(
      {buffer, tensor.shape, options.requires_grad, tensor.dtype, number});
}

Tensor from_hivemind(ByteSpan bytes) {
  const DefaultFloatMode mode;
  const HivemindMessage message = read_hivemind_message(bytes);
  if (message.compression >= kWireTypes.size())
    throw_newer("hivemind's codec " + std::to_string(message.compression));
  const WireType& type = kWireTypes[message.compression];
  const Tensor like{"", message.dtype, message.shape};
  if (!type.takes(like.dtype)) throw_malformed("a message's codec does not suit its dtype");
  const Layout layout = layout_of(like, Variant::kUpstream);
  if (layout.count > message.buffer.size()) throw_malformed("a message's buffer is too short");

  const Parts parts(type, layout);
  const bool is_widened =
      type.is_exact() && like.dtype == DType::kBFloat16 && message.buffer.size() == 2 * parts.size;
  if (!is_widened && message.buffer.size() != parts.size)
    throw_malformed("a message's buffer does not fit its shape");
  for (size_t i = 0; i < parts.counts.size(); ++i) {
    if (load<uint64_t>(message.buffer.data(), i) != parts.counts[i])
      throw_malformed("a message's counts do not fit its shape");
  }

  Tensor tensor = allocate_tensors({{like}}).items[0];
  if (!is_widened) decode(type, layout, parts, message.buffer.data(), writable(tensor));
  for (size_t i = 0; is_widened && i < layout.count; ++i) {
    store(load<uint16_t>(message.buffer.data(), (2 * i) + 1), writable(tensor), i);
  }
  return tensor;
}

}  // namespace shoestring
