#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "bindings.h"
#include "files.h"

namespace shoestring::python {
namespace {

CheckpointPart part_of(bool companions) {
  return companions ? CheckpointPart::kCompanions : CheckpointPart::kModel;
}

// A CheckpointWriter whose packet goes straight to a file.
class CheckpointFile {
 public:
  CheckpointFile(int descriptor, const PackOptions& options)
      : file_(descriptor),
        writer_([this](ByteSpan piece, size_t done) { take(piece, done); }, options) {}

  void add_blob(const std::vector<ByteArray>& pieces, const ByteArray& reference) {
    std::vector<ByteSpan> spans(pieces.size());
    std::ranges::transform(pieces, spans.begin(), [](const ByteArray& each) { return view(each); });
    without_gil([&] { writer_.add_blob(spans, view(reference)); });
  }

  CheckpointWriter::Twins finish(const nb::bytes& manifest, const Tensors& model,
                                 const Tensors* base, const Tensors& companions,
                                 const Tensors* companions_base, const nb::dict& extras,
                                 nb::handle progress, std::optional<uint64_t> result_fingerprint) {
    const Extras converted = to_extras(extras);
    progress_ = progress;
    return without_gil([&, bytes = view(manifest)] {
      auto twins = writer_.finish(bytes, {model, base, result_fingerprint},
                                  {companions, companions_base}, converted);
      file_.flush();
      return twins;
    });
  }

 private:
  void take(ByteSpan piece, size_t done) {
    file_.write(piece);
    if (std::exchange(done_, done) == done || progress_.is_none()) return;
    const HeldGil held;
    progress_(done);
  }

  FileWriter file_;
  size_t done_ = 0;
  nb::handle progress_;
  CheckpointWriter writer_;
};

void open_checkpoint(Checkpoint* checkpoint, const ByteArray& packet) {
  without_gil([&] { new (checkpoint) Checkpoint(view(packet)); });
}

nb::tuple inspect_part(const Checkpoint& checkpoint, bool companions, const Tensors* base,
                       int threads) {
  return from_info(
      without_gil([&] { return checkpoint.inspect(part_of(companions), base, threads); }));
}

void read_blob(const Checkpoint& checkpoint, size_t index, const ByteArray& reference,
               const nb::callable& take, int threads) {
  const auto give = [&](ByteSpan bytes) {
    const HeldGil held;
    take(to_bytes(bytes));
  };
  without_gil([&] { checkpoint.read_blob(index, view(reference), give, threads); });
}

void open_reader(CheckpointReader* reader, const Checkpoint& checkpoint, bool companions,
                 const Tensors* base, const UnpackOptions& options) {
  without_gil(
      [&] { new (reader) CheckpointReader(checkpoint, part_of(companions), base, options); });
}

nb::tuple layouts(const CheckpointReader& reader) {
  const Tensors tensors = reader.layouts();
  nb::list items;
  for (const Tensor& tensor : tensors.items) {
    items.append(nb::make_tuple(tensor.name, dtype_name(tensor.dtype), tensor.shape));
  }
  return nb::make_tuple(tensors.is_list, items);
}

Tensors read(const CheckpointReader& reader, size_t index) {
  return without_gil([&] { return Tensors{{reader.read(index)}}; });
}

// Each tensor's row-major bytes go to its offset in the file.
void write_tensors(const CheckpointReader& reader, int descriptor,
                   const std::vector<size_t>& indices, const std::vector<uint64_t>& offsets,
                   nb::handle progress) {
  without_gil([&] {
    reader.read_in_pieces(indices, [&](size_t i, uint64_t offset, ByteSpan bytes) {
      write_at(descriptor, bytes, offsets.at(i) + offset);
      if (progress.is_none()) return;
      const HeldGil held;
      progress(bytes.size());
    });
  });
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<CheckpointFile>(module, "CheckpointWriter")
      .def(nb::init<int, const PackOptions&>(), "descriptor"_a, "options"_a)
      .def("add_blob", &CheckpointFile::add_blob, "pieces"_a, "reference"_a)
      .def("finish", &CheckpointFile::finish, "manifest"_a, "model"_a, "base"_a.none(),
           "companions"_a, "companions_base"_a.none(), "extras"_a, "progress"_a.none(),
           "result_fingerprint"_a = nb::none());
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("__init__", open_checkpoint, "packet"_a.noconvert(), nb::keep_alive<1, 2>())
      .def("manifest", [](const Checkpoint& checkpoint) { return to_bytes(checkpoint.manifest()); })
      .def("is_list", &Checkpoint::is_list)
      .def("inspect", inspect_part, "companions"_a, "base"_a.none(), "threads"_a)
      .def("blob_sizes", &Checkpoint::blob_sizes)
      .def("read_blob", read_blob, "index"_a, "reference"_a, "take"_a, "threads"_a);
  nb::class_<CheckpointReader>(module, "CheckpointReader")
      .def("__init__", open_reader, "checkpoint"_a, "companions"_a, "base"_a.none(), "options"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def("layouts", layouts)
      .def("read", read, "index"_a)
      .def("write", write_tensors, "descriptor"_a, "indices"_a, "offsets"_a, "progress"_a.none());
  module.def("is_optimizer_state", is_optimizer_state, "name"_a);
  module.def(
      "strip_literals",
      [](const ByteArray& stream) {
        return to_bytes(without_gil([&] { return strip_literals(view(stream)); }));
      },
      "stream"_a);
  module.def(
      "restore_literals",
      [](const ByteArray& choices, const ByteArray& inflated) {
        return to_bytes(
            without_gil([&] { return restore_literals(view(choices), view(inflated)); }));
      },
      "choices"_a, "inflated"_a);
}

}  // namespace shoestring::python
