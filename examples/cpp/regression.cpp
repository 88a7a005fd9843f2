#include "regression.h"

#include <cstddef>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

namespace {

constexpr size_t kOutputs = 64;
constexpr size_t kInputs = 128;
constexpr int kExamples = 256;
constexpr float kLearningRate = 0.5F / kInputs;

// A tensor is a view of the caller's memory. Its `owner` may keep that memory alive.
shoestring::Tensors model_of(std::vector<float> weights) {
  const auto owner = std::make_shared<const std::vector<float>>(std::move(weights));
  return {{{.name = "weight",
            .dtype = shoestring::DType::kFloat32,
            .shape = {kOutputs, kInputs},
            .data = owner->data(),
            .owner = owner}}};
}

std::vector<float> weights_of(const shoestring::Tensors& model) {
  if (model.items.size() != 1 || model.items[0].dtype != shoestring::DType::kFloat32 ||
      model.items[0].shape != shoestring::Shape{kOutputs, kInputs} || model.items[0].positions) {
    throw std::invalid_argument("the model is not one that this example's aggregator wrote");
  }
  const auto* weights = static_cast<const float*>(model.items[0].data);
  return {weights, weights + model.items[0].size()};
}

std::mt19937 seeded_by(const std::string& name) {
  std::seed_seq seed(name.begin(), name.end());
  return std::mt19937(seed);
}

std::vector<float> normal_floats(size_t count, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> floats(count);
  for (float& value : floats) value = normal(random);
  return floats;
}

}  // namespace

shoestring::Tensors untrained_model() { return model_of(std::vector<float>(kOutputs * kInputs)); }

Trained train(const shoestring::Tensors& model, const std::string& client) {
  std::mt19937 shared = seeded_by("the map to learn");
  const std::vector<float> truth = normal_floats(kOutputs * kInputs, shared);

  std::mt19937 own = seeded_by(client);
  std::vector<float> weights = weights_of(model);
  double squared_error = 0;
  for (int example = 0; example < kExamples; ++example) {
    const std::vector<float> input = normal_floats(kInputs, own);
    for (size_t row = 0; row < weights.size(); row += kInputs) {
      const float error = std::inner_product(input.begin(), input.end(), &weights[row], 0.0F) -
                          std::inner_product(input.begin(), input.end(), &truth[row], 0.0F);
      for (size_t i = 0; i < kInputs; ++i) weights[row + i] -= kLearningRate * error * input[i];
      squared_error += error * error;
    }
  }
  return {model_of(std::move(weights)), squared_error / (kExamples * kOutputs)};
}
