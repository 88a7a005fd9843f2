// The server's round: move the model by the mean of the clients' updates.
#include <shoestring/shoestring.h>

#include <exception>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "files.h"
#include "regression.h"

namespace {

constexpr auto kUsage =
    "usage: aggregator MODEL [UPDATE...]\n"
    "Adds the mean of the updates to MODEL. With none, creates an untrained MODEL.\n";

void create(const std::string& model_path) {
  if (std::filesystem::exists(model_path)) {
    throw std::runtime_error(model_path + " exists already; name the updates to add to it");
  }
  write_file(model_path, shoestring::pack(untrained_model()));
}

void run_round(const std::string& model_path, const std::vector<std::string>& update_paths) {
  const shoestring::Tensors base =
      with_file(model_path, [](auto packet) { return shoestring::unpack(packet); });

  shoestring::Aggregator total(&base);
  for (const std::string& path : update_paths) {
    with_file(path, [&](auto update) { total.add(update); });
  }
  // With no budget, a packet is bit-exact.
  write_file(model_path, shoestring::pack(total.finish()));

  for (const auto& [name, extra] : total.extras()) {
    if (const auto* mean = std::get_if<shoestring::Scalar>(&extra)) {
      std::cout << "mean " << name << ": " << std::get<double>(*mean) << '\n';
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argv[1][0] == '-') {
    std::cerr << kUsage;
    return 2;
  }
  if (argc == 2) {
    create(argv[1]);
  } else {
    run_round(argv[1], {argv + 2, argv + argc});
  }
} catch (const std::exception& error) {
  std::cerr << "aggregator: " << error.what() << '\n';
  return 1;
}
