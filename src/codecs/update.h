// One tensor as an encoder sees it.
#pragma once

#include <cstddef>
#include <memory>

#include "base/values.h"
#include "codecs/tiling.h"
#include "shoestring/tensor.h"

namespace shoestring {

struct NamedValues;
class Product;

// What both ends know about a tensor before its values are coded.
struct Reference {
  DType dtype = DType::kFloat32;  // of the values, so never complex
  Values base{};
  bool nonnegative = false;                  // the decoded tensor has no value below zero
  std::shared_ptr<const Product> product{};  // the auto codec counts its levels from base + this
  std::shared_ptr<const NamedValues>
      named{};  // for a named codec, whose tiles have no bytes of their own
};

struct Update {
  Reference reference{};
  Values values{};
  Values residual{};        // owed from earlier packets, as Reals
  bool hurried = false;     // speed is worth a few percent of the bytes
  bool is_checked = false;  // lossless tiles with a base carry a hash of their result
  bool finite = true;       // the values and the base both are
};

// Reads an Update a block at a time. The pointers hold until the next call.
class UpdateReader {
 public:
  explicit UpdateReader(const Update& update) : update_(update) {}

  void read(const Run& run);
  void gather(const size_t* positions, size_t count);

  const void* values = nullptr;
  const void* base = nullptr;
  // What the receiver should end up with: the values plus the residual, rounded to the dtype. What
  // the dtype cannot express yet is not worth bytes, and stays in the residual.
  const void* goal = nullptr;

 private:
  void add_residual(const void* residual, size_t count);

  const Update& update_;
  Block values_scratch_;
  Block base_scratch_;
  Block residual_scratch_;
  Block goal_scratch_;
};

}  // namespace shoestring
