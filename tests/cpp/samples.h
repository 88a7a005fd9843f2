// Seeded tensors for the tests, and ways to compare them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

using Random = std::mt19937_64;

std::vector<float> normal_floats(size_t count, Random& random, float deviation = 1);

// Like a real update: normal values whose scale varies by row and by column.
std::vector<float> update_floats(size_t rows, size_t columns, Random& random);

// A sum of `rank` outer products, each half as strong as the one before, and faint noise.
std::vector<float> low_rank_floats(size_t rows, size_t columns, size_t rank, Random& random);

Bytes random_bytes(size_t count, Random& random);

// Tensors that own a copy of their values. `floats` are rounded to the dtype.
Tensor tensor_of_bytes(std::string name, DType dtype, Shape shape, ByteSpan bytes);
Tensor tensor_of(std::string name, Shape shape, const std::vector<float>& floats,
                 DType dtype = DType::kFloat32);

// Of a row-major tensor.
Bytes bytes_of(const Tensor& tensor);
std::vector<double> doubles_of(const Tensor& tensor);

// Runs `check` with the kernels switched to each target in turn. Nothing else may run kernels
// meanwhile.
void on_every_target(const std::function<void()>& check);

}  // namespace shoestring
