#include "stream/cast.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "base/names.h"
#include "base/overlap.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "base/text.h"
#include "kernels/cast.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

bool is_wide_float(DType dtype) { return is_float(dtype) && size_of(dtype) > 1; }

std::string_view parent_of(std::string_view name) {
  return name.substr(0, name.size() - split_name(name).back().size());
}

// The scales of quantized weights lie beside them, or under their names.
std::vector<bool> find_scales(const Tensors& named) {
  std::set<std::string, std::less<>> quantized;
  for (const Tensor& tensor : named.items) {
    if (is_wide_float(tensor.dtype) || tensor.dtype == DType::kBool || tensor.shape.size() < 2)
      continue;
    quantized.emplace(parent_of(tensor.name));
    quantized.insert(tensor.name + ".");
  }
  std::vector<bool> is_scale;
  is_scale.reserve(named.items.size());
  for (const Tensor& tensor : named.items) {
    is_scale.push_back(
        quantized.contains(parent_of(tensor.name)) &&
        mentions(split_name(tensor.name).back(), {"scale", "amax", "absmax", "map"}));
  }
  return is_scale;
}

Tensors choose_dtypes(Tensors named, const PublishOptions& options) {
  if (!options.dtype) return named;
  if (!can_cast(DType::kFloat64, *options.dtype)) {
    throw Error("dtype must be bfloat16, float16 or float32, not " +
                std::string(dtype_name(*options.dtype)) +
                "; to publish quantized weights, give them with their scales");
  }
  std::vector<bool> stays = find_scales(named);
  const NameIndex index = index_names(named);
  for (const std::string& name : options.uncast) {
    const auto found = index.find(name);
    if (found == index.end()) throw Error("uncast names " + quote(name) + ", which is no tensor");
    stays[found->second] = true;
  }
  const std::vector<size_t> firsts = find_first_views(named.items);
  for (size_t i = 0; i < stays.size(); ++i) stays[firsts[i]] = stays[firsts[i]] || stays[i];
  for (size_t i = 0; i < stays.size(); ++i) {
    Tensor& tensor = named.items[i];
    if (!stays[firsts[i]] && is_wide_float(tensor.dtype) && !is_extra_state(tensor.name))
      tensor.dtype = *options.dtype;
  }
  return named;
}

// They are worked out whenever they are read.
Values cast_values(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return Values(tensor);
  return Values(tensor).converted(
      size_of(dtype), [from = tensor.dtype, dtype](const void* in, size_t count, void* out) {
        cast(from, in, count, dtype, out);
      });
}

}  // namespace

bool can_cast(DType from, DType to) {
  return is_wide_float(from) && is_wide_float(to) && to != DType::kFloat64;
}

// Tied tensors get one Values, which shows them to be equal without a look at them.
void cast_sources(std::span<const Tensor* const> sources, std::span<TensorJob> jobs) {
  std::vector<Tensor> views(jobs.size(), Tensor{.shape = {0}});
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (sources[i] != nullptr && sources[i]->dtype != jobs[i].entry.tensor.dtype)
      views[i] = *sources[i];
  }
  const std::vector<size_t> firsts = find_first_views(views);
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (views[i].size() == 0) continue;
    const DType dtype = jobs[i].entry.tensor.dtype;
    const TensorJob& first = jobs[firsts[i]];
    const bool is_tied = firsts[i] != i && first.entry.tensor.dtype == dtype;
    jobs[i].update.values = is_tied ? first.update.values : cast_values(views[i], dtype);
  }
}

Tensors cast_copy_of(const Tensors& named, const PublishOptions& options) {
  const Tensors layout = choose_dtypes(named, options);
  std::vector<size_t> firsts = find_first_views(named.items);
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (layout.items[firsts[i]].dtype != layout.items[i].dtype) firsts[i] = i;
  }
  Tensors copy = allocate_tensors(layout, firsts);
  parallel_for(firsts.size(), options.pack.threads, [&](size_t i) {
    const Tensor& tensor = named.items[i];
    if (tensor.size() == 0 || firsts[i] != i) return;
    cast_values(tensor, copy.items[i].dtype)
        .copy(0, count_values(tensor.dtype, tensor.shape), writable(copy.items[i]));
  });
  return copy;
}

}  // namespace shoestring
