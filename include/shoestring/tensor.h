// Tensors as the library takes and returns them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shoestring {

using Bytes = std::vector<uint8_t>;
using ByteSpan = std::span<const uint8_t>;
using Shape = std::vector<uint64_t>;

// The numbers are the packet format's, and permanent.
enum class DType : uint8_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kFloat8E4M3FN = 4,
  kFloat8E5M2 = 5,
  kFloat8E4M3FNUZ = 6,
  kFloat8E5M2FNUZ = 7,
  kFloat8E8M0FNU = 8,
  kBool = 9,
  kInt8 = 10,
  kInt16 = 11,
  kInt32 = 12,
  kInt64 = 13,
  kUInt8 = 14,
  kUInt16 = 15,
  kUInt32 = 16,
  kUInt64 = 17,
  kComplex64 = 18,
  kComplex128 = 19,
  kFloat4E2M1FNX2 = 21,  // two 4-bit floats to a byte
  kOpaque = 22,          // the bytes of a value that is no array, such as a layer's extra state
};

// Names are those of NumPy and torch: "float32", "bfloat16", "float8_e4m3fn", "int64", "bool".
std::string_view dtype_name(DType dtype);
std::optional<DType> find_dtype(std::string_view name);

// Whether the name is one under which a state dict holds what a torch module's `get_extra_state`
// gave, or a checkpoint a part of that. Such a value may change its size and type at any step. So
// it always travels whole and exactly, and is no part of a fingerprint.
bool is_extra_state(std::string_view name);

// A read-only view of an array in host memory. Copying a Tensor never copies its values.
struct Tensor {
  std::string name{};  // UTF-8
  DType dtype = DType::kFloat32;
  Shape shape{};
  const void* data = nullptr;      // the element at index (0, ..., 0), in any alignment
  std::vector<int64_t> strides{};  // in elements, of any sign; empty for row-major order
  // Keeps `data` alive. Set on every tensor that the library returns, whose memory is row-major
  // and the caller's alone to write to. Optional on inputs.
  std::shared_ptr<const void> owner{};
  // If set, the tensor is sparse: zero but for these row-major positions, which ascend strictly.
  // `data` is then a vector of the elements there. It travels exactly, and cannot be in a base.
  std::shared_ptr<const std::vector<uint64_t>> positions{};

  uint64_t size() const;    // in elements
  uint64_t nbytes() const;  // of the elements that `data` holds
};

// A model or an update: tensors with distinct names, or a list of them known by position.
struct Tensors {
  std::vector<Tensor> items{};
  bool is_list = false;  // if set, names are ignored on the way in and empty on the way out
};

}  // namespace shoestring
