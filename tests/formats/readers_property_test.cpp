#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <unordered_map>

#include "formats/codecs.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "formats/test_files.h"

namespace outrider {
namespace {

template <typename Property>
void check_seeded(const Property& property) {
  rc::detail::TestParams params;
  params.seed = 20'260'101;
  params.maxSuccess = 500;
  rc::detail::TestListenerAdapter quiet;
  const std::unordered_map<std::string, rc::detail::Reproduce> no_replays;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{}, params, quiet, no_replays);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << message.str();
}

// From 0 to count - 1, whatever the size of the case.
int below(std::size_t count) { return *rc::gen::resize(100, rc::gen::inRange(0, static_cast<int>(count))); }
int any_int() { return *rc::gen::arbitrary<int>(); }
std::string any_text() { return *rc::gen::arbitrary<std::string>(); }

GgufValue any_value() {
  switch (below(6)) {
    case 0:
      return any_int();
    case 1:
      return static_cast<float>(any_int()) / 8;
    case 2:
      return below(2) == 1;
    case 3:
      return any_text();
    case 4:
      return std::vector(below(4), any_int());
    default:
      return std::vector(below(4), any_text());
  }
}

GgufValues any_values() {
  GgufValues values;
  for (int left = below(6); left > 0; --left) values["key " + any_text()] = any_value();
  return values;
}

// Safetensors has the first three types.
constexpr auto kGgufTypes = static_cast<std::size_t>(std::ranges::count(kWeightTypes, false, has_external_scales));

FileTensors any_tensors(std::size_t types) {
  FileTensors tensors;
  for (int left = 1 + below(4); left > 0; --left) {
    const WeightType type = kWeightTypes.at(below(types));
    std::vector<std::int64_t> shape(below(3), 1 + below(2));
    shape.push_back(std::int64_t{block_size(type).values} * (1 + below(2)));
    const std::string bytes(tensor_bytes(type, shape).value(), static_cast<char>(any_int()));
    tensors["t" + std::to_string(any_int())] = {std::string(type_name(type)), shape, bytes};
  }
  return tensors;
}

bool same_tensors(const StoredTensors& read, const FileTensors& written) {
  return std::ranges::equal(read, written, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.type_name == b.second.type && a.second.shape == b.second.shape &&
           std::ranges::equal(a.second.bytes, std::as_bytes(std::span(b.second.bytes)));
  });
}

struct Holds {
  const Gguf& file;
  const std::string& key;
  bool operator()(int value) const { return file.integer(key) == value; }
  bool operator()(float value) const { return file.number(key) == value; }
  bool operator()(bool value) const { return file.flag(key) == value; }
  bool operator()(const std::string& value) const { return file.string(key) == value; }
  bool operator()(const std::vector<std::int64_t>& values) const { return file.integers(key) == values; }
  bool operator()(const std::vector<int>& value) const { return std::ranges::equal(file.integers(key), value); }
  bool operator()(const std::vector<std::string>& value) const { return std::ranges::equal(file.strings(key), value); }
};

// Overwrites, drops or adds a few bytes among the first `reach`, favouring what makes counts and offsets extreme.
std::string damaged(std::string bytes, std::size_t reach) {
  const std::array<std::string, 7> extremes = {
      std::string(8, '\xff'), std::string(4, '\0'), "\xff\xff\xff\x7f", "9", "-", "99999999999999999999", "[]"};
  for (int left = 1 + below(3); left > 0 && !bytes.empty(); --left) {
    const std::size_t at = below(std::min(reach, bytes.size()));
    const std::string patch =
        below(2) == 0 ? std::string(1, static_cast<char>(below(256))) : extremes.at(below(extremes.size()));
    bytes.replace(at, below(8) == 0 ? below(9) : patch.size(), patch);
  }
  return bytes;
}

// Reads every byte that the reader vouches for.
void use_tensors(const StoredTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.type) continue;
    RC_ASSERT(tensor_bytes(*tensor.type, tensor.shape).value() == tensor.bytes.size());
    if (!tensor.bytes.empty()) decoded(tensor);
  }
}

bool is_one_line(const std::string& message) {
  return std::ranges::none_of(message, [](unsigned char c) { return c < ' '; });
}

class ReaderProperty : public testing::Test {
 protected:
  Gguf open_gguf(std::string_view bytes) { return Gguf(folder_.write("model.gguf", bytes)); }
  Safetensors open_safetensors(std::string_view bytes) {
    return Safetensors(folder_.write("model.safetensors", bytes).parent_path());
  }

  TemporaryFolder folder_;
};

TEST_F(ReaderProperty, GgufGivesBackWhatWasWritten) {
  check_seeded([&] {
    const GgufValues values = any_values();
    const FileTensors tensors = any_tensors(kGgufTypes);
    const Gguf file = open_gguf(gguf_bytes(values, tensors));
    RC_ASSERT(same_tensors(file.tensors(), tensors));
    for (const auto& [key, value] : values) RC_ASSERT(std::visit(Holds{file, key}, value));
  });
}

TEST_F(ReaderProperty, SafetensorsGivesBackWhatWasWritten) {
  check_seeded([&] {
    const FileTensors tensors = any_tensors(3);
    RC_ASSERT(same_tensors(open_safetensors(safetensors_bytes(tensors)).tensors(), tensors));
  });
}

TEST_F(ReaderProperty, EveryTruncationIsReported) {
  check_seeded([&] {
    const std::string gguf = gguf_bytes(any_values(), any_tensors(kGgufTypes));
    const std::string gguf_error = file_error([&] { open_gguf(gguf.substr(0, 4 + below(gguf.size() - 4))); });
    RC_ASSERT(gguf_error.find("truncated") != std::string::npos);
    const std::string other = safetensors_bytes(any_tensors(3));
    const std::string other_error = file_error([&] { open_safetensors(other.substr(0, 9 + below(other.size() - 9))); });
    RC_ASSERT(other_error.find("truncated") != std::string::npos);
  });
}

TEST_F(ReaderProperty, DamagedGgufIsReadSafelyOrRefusedInOneLine) {
  check_seeded([&] {
    const GgufValues values = any_values();
    const std::size_t header = gguf_bytes(values, {}).size() + 150;
    const std::string bytes = damaged(gguf_bytes(values, any_tensors(kGgufTypes)), header);
    RC_ASSERT(is_one_line(file_error([&] {
      const Gguf file = open_gguf(bytes);
      use_tensors(file.tensors());
      for (const auto& [key, value] : values) std::visit(Holds{file, key}, value);
    })));
  });
}

TEST_F(ReaderProperty, DamagedSafetensorsIsReadSafelyOrRefusedInOneLine) {
  check_seeded([&] {
    const std::string whole = safetensors_bytes(any_tensors(3));
    std::uint64_t length = 0;
    std::memcpy(&length, whole.data(), sizeof length);
    // Half the time the length is made right again, so that the damage reaches the header's entries.
    const std::string bytes =
        below(2) == 0 ? damaged(whole, 8 + length)
                      : safetensors_bytes(damaged(whole.substr(8, length), length), whole.substr(8 + length));
    RC_ASSERT(is_one_line(file_error([&] { use_tensors(open_safetensors(bytes).tensors()); })));
  });
}

}  // namespace
}  // namespace outrider
