#include "base/tensor.h"

#include <algorithm>
#include <utility>

#include "base/dtype.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/values.h"
#include "shoestring/error.h"

namespace shoestring {

uint64_t Tensor::size() const {
  uint64_t count = 1;
  for (const uint64_t length : shape) count *= length;
  return count;
}

uint64_t Tensor::nbytes() const {
  return (positions ? positions->size() : size()) * size_of(dtype);
}

bool is_possible(DType dtype, const Shape& shape) {
  uint64_t room = ((uint64_t{1} << 62) - 1) / size_of(dtype);
  for (const uint64_t length : shape) room /= std::max<uint64_t>(length, 1);
  return room > 0 && shape.size() <= kMaxAxes;
}

void check_tensor_count(size_t count) {
  if (count <= kMaxTensors) return;
  throw Unsupported(std::to_string(count) + " tensors are over the limit of " +
                    std::to_string(kMaxTensors) + "; join small ones");
}

Tensors checked(const Tensors& tensors) {
  check_tensor_count(tensors.items.size());
  Tensors named = tensors;
  for (size_t position = 0; position < named.items.size(); ++position) {
    Tensor& tensor = named.items[position];
    if (named.is_list) tensor.name = std::to_string(position);
    const auto refuse = [&](const std::string& why) {
      throw Error("tensor " + quote(tensor.name) + " " + why);
    };
    if (!is_utf8(tensor.name)) refuse("has a name that is not UTF-8");
    if (tensor.name.size() > kMaxNameBytes) {
      refuse("has a name of over " + std::to_string(kMaxNameBytes) + " bytes");
    }
    if (!is_possible(tensor.dtype, tensor.shape)) refuse("has too many axes or elements");
    if (tensor.data == nullptr && tensor.nbytes() != 0) refuse("has no data");
    if (!tensor.strides.empty() && tensor.strides.size() != stored_part(tensor).shape.size()) {
      refuse("needs one stride for each axis, or none");
    }
    if (const auto& at = tensor.positions; at && !at->empty()) {
      if (std::ranges::adjacent_find(*at, std::greater_equal()) != at->end())
        refuse("has positions that do not ascend strictly");
      if (at->back() >= tensor.size()) refuse("has a position outside its shape");
    }
  }
  index_names(named);
  return named;
}

Tensor stored_part(const Tensor& tensor) {
  if (!tensor.positions) return tensor;
  return {tensor.name, tensor.dtype, {tensor.positions->size()}, tensor.data, tensor.strides};
}

NameIndex index_names(const Tensors& tensors) {
  NameIndex index(tensors.items.size());
  for (const Tensor& tensor : tensors.items) {
    if (!index.try_emplace(tensor.name, index.size()).second) {
      throw Error("two tensors are named " + quote(tensor.name));
    }
  }
  return index;
}

Tensors allocate_tensors(Tensors like, std::span<const size_t> firsts) {
  // Tensors too small for huge pages of their own share slabs. The smallest stay out, so that
  // keeping a counter does not keep a slab.
  constexpr size_t kSmallest = size_t{32} << 10;
  constexpr size_t kSlab = size_t{8} << 20;
  std::vector<Tensor*> sharing;
  size_t slab_size = 0;
  const auto padded = [](const Tensor* tensor) { return (tensor->nbytes() + 63) / 64 * 64; };
  const auto close_slab = [&] {
    const std::shared_ptr<uint8_t> slab = share_zeros(std::exchange(slab_size, 0));
    const uint8_t* next = slab.get();
    for (Tensor* tensor : std::exchange(sharing, {})) {
      tensor->owner = slab;
      tensor->data = std::exchange(next, next + padded(tensor));
    }
  };

  for (size_t i = 0; i < like.items.size(); ++i) {
    Tensor& tensor = like.items[i];
    if (like.is_list) tensor.name.clear();
    tensor.strides.clear();
    if (!firsts.empty() && firsts[i] != i) continue;
    if (tensor.nbytes() < kSmallest || tensor.nbytes() >= kSlab) {
      tensor.owner = share_zeros(tensor.nbytes());
      tensor.data = tensor.owner.get();
      continue;
    }
    sharing.push_back(&tensor);
    slab_size += padded(&tensor);
    if (slab_size >= kSlab) close_slab();
  }
  close_slab();
  for (size_t i = 0; i < firsts.size(); ++i) {
    like.items[i].owner = like.items[firsts[i]].owner;
    like.items[i].data = like.items[firsts[i]].data;
  }
  return like;
}

uint8_t* writable(const Tensor& tensor, size_t position) {
  return static_cast<uint8_t*>(const_cast<void*>(tensor.data)) +
         (position * size_of(value_type(tensor.dtype)));
}

}  // namespace shoestring
