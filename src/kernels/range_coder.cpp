#include "kernels/range_coder.h"

#include <utility>

namespace shoestring {

void RangeEncoder::number(uint64_t value) {
  NumberModel model;
  number(model, value);
}

void RangeEncoder::section(Bytes bytes) {
  number(bytes.size());
  attach(std::move(bytes));
}

Bytes RangeEncoder::finish() {
  // Round up to a value that stays within the range whatever follows the bytes written.
  const size_t closing = closing_bytes(range_);
  const uint32_t unwritten = UINT32_MAX >> (8 * closing);
  low_ += unwritten;
  if (low_ < unwritten) carry();
  for (size_t i = 0; i < closing; ++i) shift_out();

  size_t size = head_.size();
  for (const Bytes& section : sections_) size += section.size();
  ByteWriter stream;
  stream.reserve(size);
  stream.raw(head_);
  for (size_t i = sections_.size(); i-- > 0;) stream.raw(sections_[i]);
  return stream.take();
}

RangeDecoder::RangeDecoder(ByteSpan stream) : stream_(stream), head_size_(stream.size()) {
  for (size_t i = 0; i < sizeof(code_); ++i) shift_in();
  if (code_ >= range_) throw_malformed("a range-coded stream is out of range");
}

size_t RangeDecoder::number(size_t limit) {
  NumberModel model;
  return number(model, limit);
}

int RangeDecoder::signed_number(int limit) {
  NumberModel model;
  return signed_number(model, limit);
}

ByteSpan RangeDecoder::attached(size_t size) {
  if (size > head_size_) throw_malformed("a section runs past the start of its tile");
  head_size_ -= size;
  return stream_.subspan(head_size_, size);
}

void RangeDecoder::finish() const {
  if (position_ - sizeof(code_) + closing_bytes(range_) != head_size_) {
    throw_malformed("a range-coded stream has the wrong length");
  }
}

}  // namespace shoestring
