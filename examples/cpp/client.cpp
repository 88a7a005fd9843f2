// One client's round: train on the current model, and pack the change within a byte budget.
#include <shoestring/shoestring.h>

#include <exception>
#include <filesystem>
#include <iostream>
#include <string>

#include "files.h"
#include "regression.h"

namespace {

constexpr auto kUsage =
    "usage: client NAME MODEL\n"
    "Trains MODEL and writes the update to NAME.shoe. What does not fit waits in NAME.sender.\n";

shoestring::Sender resume(const std::string& state_path) {
  if (!std::filesystem::exists(state_path)) return shoestring::Sender({.max_bytes = 2000});
  return with_file(state_path, [](auto saved) { return shoestring::Sender::load(saved); });
}

void run_round(const std::string& name, const std::string& model_path) {
  const shoestring::Tensors base =
      with_file(model_path, [](auto packet) { return shoestring::unpack(packet); });
  const Trained trained = train(base, name);

  shoestring::Sender sender = resume(name + ".sender");
  const shoestring::Bytes update = sender.pack(trained.model, &base, {{"loss", trained.loss}});

  // The state goes last: if a write fails, running again gives the same update.
  write_file(name + ".shoe", update);
  write_file(name + ".sender", sender.save());
  std::cout << name << ".shoe: " << update.size() << " bytes\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << kUsage;
    return 2;
  }
  run_round(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::cerr << "client: " << error.what() << '\n';
  return 1;
}
