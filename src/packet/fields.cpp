#include "packet/fields.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/tensor.h"
#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

enum Tag : uint8_t { kFalse, kTrue, kInteger, kReal, kText, kList };

void write_scalar(ByteWriter& out, const Scalar& scalar) {
  if (const auto* flag = std::get_if<bool>(&scalar)) {
    out.byte(*flag ? kTrue : kFalse);
  } else if (const auto* integer = std::get_if<int64_t>(&scalar)) {
    out.byte(kInteger);
    out.varint(zigzag(static_cast<uint64_t>(*integer)));
  } else if (const auto* real = std::get_if<double>(&scalar)) {
    out.byte(kReal);
    out.fixed(*real);
  } else {
    out.byte(kText);
    out.text(std::get<std::string>(scalar));
  }
}

Scalar read_scalar(ByteReader& in, uint8_t tag) {
  if (tag == kFalse || tag == kTrue) return tag == kTrue;
  if (tag == kInteger) return static_cast<int64_t>(unzigzag(in.varint()));
  if (tag == kReal) return in.fixed<double>();
  if (tag == kText) return in.text();
  throw_newer("an extra of type " + std::to_string(tag));
}

// The length of the common start of two texts, as far as one byte can say.
template <class Text>
size_t common_length(const Text& one, const Text& other) {
  const auto end = std::ranges::mismatch(one, other).in1;
  return std::min<size_t>(static_cast<size_t>(end - one.begin()), UINT8_MAX);
}

std::string checked_name(std::string name) {
  if (name.size() > kMaxNameBytes) {
    throw_malformed("a name has over " + std::to_string(kMaxNameBytes) + " bytes");
  }
  if (!is_utf8(name)) throw_malformed("a name is not UTF-8");
  return name;
}

}  // namespace

size_t read_tensor_count(ByteReader& in) {
  const size_t count = in.count();
  if (count > kMaxTensors) {
    throw_malformed("there are over " + std::to_string(kMaxTensors) + " tensors");
  }
  return count;
}

std::string read_name(ByteReader& in) { return checked_name(in.text()); }

void write_layout(ByteWriter& out, const Tensor& tensor) {
  out.byte(static_cast<uint8_t>(tensor.dtype));
  out.varint(tensor.shape.size());
  for (const uint64_t length : tensor.shape) out.varint(length);
}

void read_layout(ByteReader& in, Tensor& tensor) {
  const uint8_t dtype = in.byte();
  if (!is_dtype(dtype)) throw_newer("dtype number " + std::to_string(dtype));
  tensor.dtype = static_cast<DType>(dtype);
  tensor.shape.resize(in.count());
  for (uint64_t& length : tensor.shape) length = in.varint();
  if (!is_possible(tensor.dtype, tensor.shape)) throw_malformed("a shape is impossibly large");
}

Role read_role(uint64_t number) {
  if (number > static_cast<uint64_t>(Role::kBuffer)) {
    throw_newer("role number " + std::to_string(number));
  }
  return static_cast<Role>(number);
}

void NameCode::write(ByteWriter& out, const std::string& name) {
  std::string_view middle = name;
  const size_t start = common_length<std::string_view>(middle, last_);
  middle.remove_prefix(start);
  const size_t end = common_length(std::views::reverse(middle),
                                   std::views::reverse(std::string_view(before_last_)));
  middle.remove_suffix(end);

  out.byte(static_cast<uint8_t>(start));
  out.byte(static_cast<uint8_t>(end));
  out.sized({reinterpret_cast<const uint8_t*>(middle.data()), middle.size()});
  before_last_ = std::exchange(last_, name);
}

std::string NameCode::read(ByteReader& in) {
  const size_t start = in.byte();
  const size_t end = in.byte();
  const ByteSpan middle = in.sized();
  if (start > last_.size() || end > before_last_.size()) throw_malformed("a name borrows too much");
  std::string name = last_.substr(0, start);
  name.append(middle.begin(), middle.end()).append(before_last_, before_last_.size() - end);
  before_last_ = std::exchange(last_, checked_name(name));
  return name;
}

void write_extras(ByteWriter& out, const Extras& extras) {
  std::unordered_set<std::string_view, NameHash> names;
  out.varint(extras.size());
  for (const auto& [name, extra] : extras) {
    if (!names.insert(name).second) throw Error("two extras are named " + quote(name));
    out.text(name);
    if (const auto* list = std::get_if<std::vector<Scalar>>(&extra)) {
      out.byte(kList);
      out.varint(list->size());
      for (const Scalar& item : *list) write_scalar(out, item);
    } else {
      write_scalar(out, std::get<Scalar>(extra));
    }
  }
}

Extras read_extras(ByteReader& in) {
  Extras extras;
  std::unordered_set<std::string, NameHash> names;
  for (size_t left = in.count(); left > 0; --left) {
    std::string name = in.text();
    if (!names.insert(name).second) throw_malformed("two extras have one name");
    const uint8_t tag = in.byte();
    if (tag == kList) {
      std::vector<Scalar> list(in.count());
      for (Scalar& item : list) item = read_scalar(in, in.byte());
      extras.emplace_back(std::move(name), std::move(list));
    } else {
      extras.emplace_back(std::move(name), read_scalar(in, tag));
    }
  }
  return extras;
}

}  // namespace shoestring
