// Writes the named test models, "pocket" or "fourfold", as safetensors folders under the given one. Run it in the
// project's root. A name such as dense+tiny adds a tower to a model.
#include <fmt/core.h>

#include "model/fourfold.h"
#include "model/test_models.h"
#include "model/test_towers.h"

int main(int argc, char** argv) {
  if (argc < 3) {
    fmt::print(stderr, "usage: write_test_models FOLDER NAME...\n");
    return 2;
  }
  for (const std::string name : std::span(argv, argc).subspan(2)) {
    const std::filesystem::path folder = std::filesystem::path(argv[1]) / name;
    if (name == "pocket") {
      outrider::write_pocket_folder(folder);
      continue;
    }
    const std::size_t plus = name.find('+');
    outrider::FolderModel model = outrider::as_folder(name == "fourfold" ? outrider::fourfold_model()
                                                                         : outrider::test_model(name.substr(0, plus)));
    if (plus != std::string::npos) model = with_tower(model, outrider::test_tower(name.substr(plus + 1)));
    static_cast<void>(model.write(folder));
  }
}
