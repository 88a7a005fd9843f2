#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <new>

#include "bindings.h"

namespace shoestring::python {
namespace {

using Floats = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Sizes = std::span<const uint64_t>;

void construct(AllReduce* self, const std::vector<Shape>& shapes, size_t rank, size_t ranks,
               uint64_t max_bytes, std::optional<bool> sharded, uint64_t bucket_values,
               std::string_view effort, int threads, uint64_t local_steps) {
  Route route = Route::kAuto;
  if (sharded) route = *sharded ? Route::kSharded : Route::kGather;
  new (self) AllReduce(shapes, {rank, ranks, max_bytes, route, bucket_values, parse_effort(effort),
                                threads, local_steps});
}

void average(const AllReduce& plan, size_t bucket, const Floats& values, const Floats& residual,
             const Floats& mean, const nb::callable& all_to_all) {
  const auto span_of = [](const Floats& array) { return std::span(array.data(), array.size()); };
  without_gil([&] {
    plan.average(bucket, span_of(values), span_of(residual), span_of(mean),
                 to_transport(all_to_all));
  });
}

}  // namespace

AllToAll to_transport(const nb::callable& all_to_all) {
  return [&all_to_all](ByteSpan outgoing, Sizes sent, Sizes received) {
    const HeldGil held;
    const auto incoming =
        nb::cast<ByteArray>(all_to_all(to_bytes(outgoing), std::vector(sent.begin(), sent.end()),
                                       std::vector(received.begin(), received.end())));
    return Bytes(incoming.data(), incoming.data() + incoming.size());
  };
}

void bind_all_reduce(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Progress>(module, "Progress")
      .def_ro("error", &Progress::error)
      .def_ro("residual", &Progress::residual)
      .def_ro("lag", &Progress::lag)
      .def_ro("starved", &Progress::starved);
  nb::class_<AllReduce>(module, "AllReduce")
      .def("__init__", construct, "shapes"_a, "rank"_a, "ranks"_a, "max_bytes"_a,
           "sharded"_a.none(), "bucket_values"_a, "effort"_a, "threads"_a, "local_steps"_a)
      .def("bucket_lengths", &AllReduce::bucket_lengths)
      .def("bytes_sent", &AllReduce::bytes_sent)
      .def("progress", &AllReduce::progress)
      .def("average", average, "bucket"_a, "values"_a.noconvert(), "residual"_a.noconvert(),
           "mean"_a.noconvert(), "all_to_all"_a);
}

}  // namespace shoestring::python
