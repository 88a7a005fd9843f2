// What the clients learn together: a linear map, of which each sees examples of its own.
#pragma once

#include <shoestring/tensor.h>

#include <string>

shoestring::Tensors untrained_model();

struct Trained {
  shoestring::Tensors model;
  double loss;  // the mean squared error on each example, just before learning from it
};

// One pass of SGD over examples that are drawn from the client's name. Throws
// std::invalid_argument if `model` is not laid out as the untrained one.
Trained train(const shoestring::Tensors& model, const std::string& client);
