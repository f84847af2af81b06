// Writes the named test models, or "pocket", as safetensors folders under the given one. Run it in the project's root.
#include <fmt/core.h>

#include "model/test_models.h"

int main(int argc, char** argv) {
  if (argc < 3) {
    fmt::print(stderr, "usage: write_test_models FOLDER NAME...\n");
    return 2;
  }
  for (const std::string name : std::span(argv, argc).subspan(2)) {
    const std::filesystem::path folder = std::filesystem::path(argv[1]) / name;
    static_cast<void>(name == "pocket" ? outrider::write_pocket_folder(folder)
                                       : outrider::as_folder(outrider::test_model(name)).write(folder));
  }
}
