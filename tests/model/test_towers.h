// Vision towers with made-up weights, which are the same on every machine. They fit a model of width 256.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "model/test_models.h"

namespace outrider {

struct TestTower {
  std::string name;
  int width = 0;
  int heads = 0;
  int feed_forward = 0;
  int blocks = 2;
  int output = 256;
};

// "tiny", and the three published widths with two blocks each: "small", "medium" and "large". A change needs
// tests/data/images made again.
const TestTower& test_tower(const std::string& name);

// The same weights exactly, as Qwen publishes them beside a model's and as llama.cpp's converter rewrites them.
FolderModel with_tower(FolderModel model, const TestTower& tower);
GgufModel as_mmproj(const TestTower& tower);

}  // namespace outrider
