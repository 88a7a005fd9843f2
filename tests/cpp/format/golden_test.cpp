// The files in tests/format: those in golden/ keep their meaning on every CPU, and those in
// refused/ are refused for the reason that their names give.
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <optional>
#include <stdexcept>

#include "base/dtype.h"
#include "samples.h"
#include "shoestring/shoestring.h"
#include "stream/sender_state.h"

namespace shoestring {
namespace {

using Path = std::filesystem::path;

Path folder(const char* name) { return Path(SHOESTRING_FORMAT_DIR) / name; }

Bytes read_file(const Path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

// The packets and saved states in a folder, but for the packets that serve as bases.
std::vector<Path> cases_in(const Path& folder) {
  std::vector<Path> cases;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const Path& path = entry.path();
    const Path kind = path.extension();
    const bool is_case = kind == ".shoe" || kind == ".sender" || kind == ".publisher";
    if (is_case && path.stem().extension() != ".base") cases.push_back(path);
  }
  return cases;
}

std::optional<Tensors> base_of(Path packet) {
  const Path base = packet.replace_extension(".base.shoe");
  if (!std::filesystem::exists(base)) return std::nullopt;
  return unpack(read_file(base));
}

Tensors residuals_of(ByteSpan saved_sender) {
  Tensors tensors;
  for (Residual& residual : load_state(saved_sender).residuals) {
    residual.open();
    const Tensor& like = residual.tensor();
    const Shape vector{count_values(like.dtype, like.shape)};
    tensors.items.push_back(
        tensor_of_bytes(like.name, residual.real_type(), vector, residual.bytes()));
  }
  return tensors;
}

Tensors made_dense(Tensors tensors) {
  for (Tensor& tensor : tensors.items) {
    if (!tensor.positions) continue;
    const size_t size = size_of(tensor.dtype);
    const Bytes elements = bytes_of(tensor);
    Bytes all(tensor.size() * size);
    for (size_t i = 0; i < tensor.positions->size(); ++i) {
      std::copy_n(&elements[i * size], size, &all[(*tensor.positions)[i] * size]);
    }
    tensor = tensor_of_bytes(tensor.name, tensor.dtype, tensor.shape, all);
  }
  return tensors;
}

// A packet's tensors, a Sender's residuals or a Publisher's replica.
Tensors contents_of(const Path& path, const std::optional<Tensors>& base) {
  const Bytes bytes = read_file(path);
  if (path.extension() == ".sender") return residuals_of(bytes);
  if (path.extension() == ".publisher") return Publisher::load(bytes).replica();
  return made_dense(unpack(bytes, base ? &*base : nullptr));
}

std::map<Path, uint64_t> read_pins() {
  std::map<Path, uint64_t> pins;
  std::ifstream lines(folder("golden") / "pins.txt");
  std::string name;
  for (uint64_t pin = 0; lines >> name >> std::hex >> pin;) pins[folder("golden") / name] = pin;
  if (!lines.eof() || pins.empty()) throw std::runtime_error("cannot read all of pins.txt");
  return pins;
}

TEST(Golden, EveryFileIsPinned) {
  const auto pins = read_pins();
  for (const Path& path : cases_in(folder("golden"))) EXPECT_TRUE(pins.contains(path)) << path;
}

TEST(Golden, FilesDecodeToTheirPinsOnEveryTarget) {
  on_every_target([] {
    for (const auto& [path, pin] : read_pins()) {
      SCOPED_TRACE(path);
      uint64_t found = 0;
      EXPECT_NO_THROW(found = fingerprint(contents_of(path, base_of(path))));
      EXPECT_EQ(found, pin);
    }
  });
}

TEST(Golden, BadFilesAreRefusedOnEveryTarget) {
  const std::vector<Path> cases = cases_in(folder("refused"));
  ASSERT_FALSE(cases.empty());
  on_every_target([&] {
    for (const Path& path : cases) {
      SCOPED_TRACE(path);
      const std::string name = path.filename();
      const std::optional<Tensors> base = base_of(path);
      if (name.starts_with("corrupt-")) {
        EXPECT_THROW(contents_of(path, base), CorruptPacket);
      } else if (name.starts_with("unsupported-")) {
        EXPECT_THROW(contents_of(path, base), Unsupported);
      } else if (name.starts_with("wrongbase-")) {
        EXPECT_THROW(contents_of(path, base), WrongBase);
      } else {
        ADD_FAILURE() << "the name gives no reason";
      }
    }
  });
}

}  // namespace
}  // namespace shoestring
