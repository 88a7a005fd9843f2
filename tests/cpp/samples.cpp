#include "samples.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/bytes.h"
#include "base/tensor.h"
#include "kernels/convert.h"

namespace shoestring {

std::vector<float> normal_floats(size_t count, Random& random, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> floats(count);
  for (float& value : floats) value = normal(random);
  return floats;
}

std::vector<float> update_floats(size_t rows, size_t columns, Random& random) {
  const std::vector<float> row_scales = normal_floats(rows, random, 0.7F);
  const std::vector<float> column_scales = normal_floats(columns, random, 0.5F);
  std::vector<float> floats = normal_floats(rows * columns, random);
  for (size_t i = 0; i < floats.size(); ++i) {
    floats[i] *= std::exp(row_scales[i / columns] + column_scales[i % columns]);
  }
  return floats;
}

std::vector<float> low_rank_floats(size_t rows, size_t columns, size_t rank, Random& random) {
  std::vector<float> floats = normal_floats(rows * columns, random, 0.01F);
  for (size_t k = 0; k < rank; ++k) {
    const std::vector<float> left =
        normal_floats(rows, random, std::ldexp(1.0F, -static_cast<int>(k)));
    const std::vector<float> right = normal_floats(columns, random);
    for (size_t i = 0; i < floats.size(); ++i) floats[i] += left[i / columns] * right[i % columns];
  }
  return floats;
}

Bytes random_bytes(size_t count, Random& random) {
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  return bytes;
}

Tensor tensor_of_bytes(std::string name, DType dtype, Shape shape, ByteSpan bytes) {
  const Tensor tensor = allocate_tensors({{{std::move(name), dtype, std::move(shape)}}}).items[0];
  std::ranges::copy(bytes.first(tensor.nbytes()), writable(tensor));
  return tensor;
}

Tensor tensor_of(std::string name, Shape shape, const std::vector<float>& floats, DType dtype) {
  Bytes bytes(floats.size() * sizeof(double));
  if (dtype == DType::kFloat32) {
    for (size_t i = 0; i < floats.size(); ++i) store(floats[i], bytes.data(), i);
  } else if (dtype == DType::kFloat64) {
    for (size_t i = 0; i < floats.size(); ++i) store<double>(floats[i], bytes.data(), i);
  } else {
    scalar::narrow(dtype, floats.data(), floats.size(), bytes.data());
  }
  return tensor_of_bytes(std::move(name), dtype, std::move(shape), bytes);
}

Bytes bytes_of(const Tensor& tensor) {
  const auto* data = static_cast<const uint8_t*>(tensor.data);
  return {data, data + tensor.nbytes()};
}

std::vector<double> doubles_of(const Tensor& tensor) {
  if (tensor.dtype == DType::kFloat64) {
    const auto* data = static_cast<const double*>(tensor.data);
    return {data, data + tensor.size()};
  }
  std::vector<float> floats(tensor.size());
  if (tensor.dtype == DType::kFloat32) {
    std::copy_n(static_cast<const float*>(tensor.data), floats.size(), floats.begin());
  } else {
    scalar::widen(tensor.dtype, tensor.data, floats.size(), floats.data());
  }
  return {floats.begin(), floats.end()};
}

}  // namespace shoestring
