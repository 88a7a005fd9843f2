#include "base/values.h"

#include <algorithm>
#include <cstring>

#include "base/bytes.h"
#include "base/dtype.h"

namespace shoestring {

const void* zeros() {
  static constexpr Block kZeros{};
  return kZeros.bytes.data();
}

uint64_t count_values(DType dtype, const Shape& shape) {
  uint64_t count = size_of(dtype) / size_of(value_type(dtype));
  for (const uint64_t length : shape) count *= length;
  return count;
}

Values::Values(const Tensor& tensor)
    : data_(static_cast<const uint8_t*>(tensor.data)), size_(size_of(value_type(tensor.dtype))) {
  if (tensor.size() == 0) return;
  const auto value_size = static_cast<ptrdiff_t>(size_);
  const auto element_size = static_cast<ptrdiff_t>(size_of(tensor.dtype));

  // Axes that continue each other in memory are merged, so a row-major tensor ends up with one.
  axes_.push_back({static_cast<size_t>(element_size / value_size), value_size});
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    const size_t length = tensor.shape[axis];
    if (length == 1) continue;
    Axis& inner = axes_.back();
    const ptrdiff_t continued = inner.stride * static_cast<ptrdiff_t>(inner.length);
    const ptrdiff_t stride =
        tensor.strides.empty() ? continued : tensor.strides[axis] * element_size;
    if (stride == continued) {
      inner.length *= length;
    } else if (inner.length == 1) {
      inner = {length, stride};
    } else {
      axes_.push_back({length, stride});
    }
  }
  const bool aligned = reinterpret_cast<uintptr_t>(data_) % size_ == 0;
  if (axes_.size() == 1 && axes_[0].stride == value_size && aligned) axes_.clear();
}

Values::Values(const void* data, size_t size, size_t first, size_t stride, size_t width)
    : data_(static_cast<const uint8_t*>(data)), size_(size), first_(first) {
  if (stride == width) return;
  axes_ = {{stride, static_cast<ptrdiff_t>(size)},
           {SIZE_MAX, static_cast<ptrdiff_t>(width * size)}};
}

struct Values::Conversion {
  Values source;
  Converter convert;
};

Values Values::converted(size_t size, Converter convert) const {
  Values result(nullptr, size);
  result.conversion_ = std::make_shared<const Conversion>(Conversion{*this, std::move(convert)});
  return result;
}

const uint8_t* Values::locate(size_t position) const {
  position -= first_;
  if (axes_.empty()) return data_ + (position * size_);
  ptrdiff_t offset = 0;
  for (const Axis& axis : axes_) {
    offset += static_cast<ptrdiff_t>(position % axis.length) * axis.stride;
    position /= axis.length;
  }
  return data_ + offset;
}

bool Values::are_in_a_row(size_t first, size_t count) const {
  if (axes_.empty()) return true;
  const auto [length, stride] = axes_.front();
  return stride == static_cast<ptrdiff_t>(size_) && ((first - first_) % length) + count <= length;
}

template <class Use>
void Values::with_locator(const Use& use) const {
  const uint8_t* data = data_;
  const size_t first = first_;
  if (axes_.empty()) {
    use([=, size = size_](size_t position) { return data + ((position - first) * size); });
  } else if (axes_.size() == 2) {
    use([=, inner = axes_[0], outer = axes_[1].stride](size_t position) {
      return data + (static_cast<ptrdiff_t>((position - first) / inner.length) * outer) +
             (static_cast<ptrdiff_t>((position - first) % inner.length) * inner.stride);
    });
  } else {
    use([this](size_t position) { return locate(position); });
  }
}

const void* Values::read(size_t first, size_t count, Block& scratch) const {
  if (!present()) return zeros();
  if (!conversion_ && count > 0 && are_in_a_row(first, count)) {
    const uint8_t* place = locate(first);
    if ((reinterpret_cast<uintptr_t>(place) & (size_ - 1)) == 0) return place;
  }
  copy(first, count, scratch.data());
  return scratch.data();
}

template <class Visit>
void Values::walk(size_t first, size_t count, const Visit& visit) const {
  with_word(size_, [&]<class Word>(Word word) {
    const auto [length, stride] = axes_.front();
    for (size_t done = 0; done < count;) {
      const uint8_t* start = locate(first + done);
      const size_t run = std::min(count - done, length - ((first - first_ + done) % length));
      for (size_t i = 0; i < run; ++i) {
        visit(word, start + (static_cast<ptrdiff_t>(i) * stride), done + i);
      }
      done += run;
    }
  });
}

void Values::copy(size_t first, size_t count, void* out) const {
  if (conversion_) {
    Block scratch;
    for (size_t done = 0; done < count; done += kBlock) {
      const size_t run = std::min(kBlock, count - done);
      conversion_->convert(conversion_->source.read(first + done, run, scratch), run,
                           static_cast<uint8_t*>(out) + (done * size_));
    }
    return;
  }
  if (are_in_a_row(first, count)) {
    std::memcpy(out, locate(first), count * size_);
    return;
  }
  walk(first, count, [out]<class Word>(Word, const uint8_t* place, size_t i) {
    store(load<Word>(place), out, i);
  });
}

const void* Values::gather(const size_t* positions, size_t count, Block& scratch) const {
  if (!present()) return zeros();
  if (conversion_) {
    Block source;
    conversion_->convert(conversion_->source.gather(positions, count, source), count,
                         scratch.data());
    return scratch.data();
  }
  with_word(size_, [&]<class Word>(Word) {
    with_locator([=, out = scratch.data()](const auto& place) {
      for (size_t i = 0; i < count; ++i) store(load<Word>(place(positions[i])), out, i);
    });
  });
  return scratch.data();
}

void Values::prefetch(size_t first, size_t count) const {
  constexpr size_t kLine = 64;
  if (conversion_) conversion_->source.prefetch(first, count);
  if (contiguous() == nullptr) return;
  for (size_t i = 0; i < count * size_; i += kLine) __builtin_prefetch(locate(first) + i, 0, 2);
}

bool are_equal(const Values& one, const Values& other, size_t count) {
  if (!one.present() && !other.present()) return true;
  if (one.contiguous() != nullptr && one.contiguous() == other.contiguous()) return true;
  if (one.conversion_ && one.conversion_ == other.conversion_) return true;
  Block one_scratch;
  Block other_scratch;
  for (size_t first = 0; first < count; first += kBlock) {
    const size_t run = std::min(kBlock, count - first);
    if (std::memcmp(one.read(first, run, one_scratch), other.read(first, run, other_scratch),
                    run * std::max(one.size_, other.size_)) != 0) {
      return false;
    }
  }
  return true;
}

void WritableValues::write(size_t first, size_t count, const void* values) const {
  if (are_in_a_row(first, count)) {
    std::memcpy(const_cast<uint8_t*>(locate(first)), values, count * size_);
    return;
  }
  walk(first, count, [values]<class Word>(Word, const uint8_t* place, size_t i) {
    store(load<Word>(values, i), const_cast<uint8_t*>(place));
  });
}

void WritableValues::scatter(const size_t* positions, size_t count, const void* values) const {
  with_word(size_, [&]<class Word>(Word) {
    with_locator([=](const auto& place) {
      // Stores wait for their lines one after another, but prefetches do not.
      constexpr size_t kAtOnce = 32;
      std::array<uint8_t*, kAtOnce> places;
      for (size_t first = 0; first < count; first += kAtOnce) {
        const size_t run = std::min(kAtOnce, count - first);
        for (size_t i = 0; i < run; ++i) {
          places[i] = const_cast<uint8_t*>(place(positions[first + i]));
          __builtin_prefetch(places[i], 1);
        }
        for (size_t i = 0; i < run; ++i) store(load<Word>(values, first + i), places[i]);
      }
    });
  });
}

}  // namespace shoestring
