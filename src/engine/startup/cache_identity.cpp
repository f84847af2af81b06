#include "engine/startup/cache_identity.h"

#include <gnu/libc-version.h>
#include <link.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "formats/companions.h"
#include "formats/load_threads.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

using Bytes = std::span<const std::byte>;

constexpr std::size_t kPieceBytes = std::size_t{16} << 20;
constexpr std::size_t kSampleBytes = 4096;
constexpr std::size_t kMostSamples = 2048;

// A value is read in every way that the model's reader could read it.
void add_metadata(Hasher& hasher, const Gguf& file) {
  for (const std::string_view key : file.keys()) {
    if (key.starts_with("tokenizer.")) continue;
    hasher.add_text(key);
    const auto attempt = [&](const auto& add) {
      try {
        add();
      } catch (const FileError&) {
        hasher.add_text("another kind");
      }
    };
    attempt([&] { hasher.add(file.integer(key).value_or(0)); });
    attempt([&] { hasher.add(file.number(key).value_or(0)); });
    attempt([&] { hasher.add(file.flag(key).value_or(false)); });
    attempt([&] { hasher.add_text(file.string(key).value_or("")); });
    attempt([&] { std::ranges::for_each(file.integers(key), [&](std::int64_t value) { hasher.add(value); }); });
    attempt([&] { std::ranges::for_each(file.strings(key), [&](std::string_view text) { hasher.add_text(text); }); });
  }
}

void add_configurations(Hasher& hasher, const std::filesystem::path& folder) {
  for (const std::string& name : file_names(folder)) {
    if (!name.ends_with("config.json") || name == "tokenizer_config.json" || name == "generation_config.json") continue;
    hasher.add_text(name).add_text(MappedFile(folder / name).text());
  }
}

void add_tensors(Hasher& hasher, const StoredTensors& tensors, bool sampled = false) {
  const std::size_t period = 1 + tensors.size() / kMostSamples;
  std::size_t index = 0;
  std::vector<Bytes> pieces;
  for (const auto& [name, tensor] : tensors) {
    hasher.add_text(name).add_text(tensor.type_name).add(tensor.shape.size());
    hasher.add_bytes(std::as_bytes(std::span(tensor.shape)));
    if (sampled) {
      if (index++ % period == 0) pieces.push_back(tensor.bytes.first(std::min(kSampleBytes, tensor.bytes.size())));
      continue;
    }
    for (std::size_t at = 0; at < tensor.bytes.size(); at += kPieceBytes) {
      pieces.push_back(tensor.bytes.subspan(at, std::min(kPieceBytes, tensor.bytes.size() - at)));
    }
  }
  std::vector<Checksum> sums(pieces.size());
  on_load_threads(pieces.size(), [&](std::size_t i) { sums[i] = checksum(pieces[i]); });
  hasher.add_bytes(std::as_bytes(std::span(sums)));
}

// Gives the code and constants, GPU kernels included, of the program or library that this function is part of. A
// version number would miss a build with other flags or changed sources.
std::vector<Bytes> own_code() {
  std::vector<Bytes> segments;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* result) {
        const auto here = reinterpret_cast<std::uintptr_t>(&own_code);
        std::vector<Bytes> constant;
        bool own = false;
        for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
          if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0) continue;
          const std::uintptr_t start = object->dlpi_addr + segment.p_vaddr;
          own = own || here - start < segment.p_filesz;
          // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers.
          constant.emplace_back(reinterpret_cast<const std::byte*>(start), segment.p_filesz);
        }
        if (own) *static_cast<std::vector<Bytes>*>(result) = constant;
        return own ? 1 : 0;
      },
      &segments);
  return segments;
}

}  // namespace

Digest digest_files(std::span<const ModelFiles* const> all, const std::filesystem::path& mmproj) {
  Hasher hasher;
  if (!mmproj.empty()) {
    const Gguf tower(mmproj);
    add_metadata(hasher, tower);
    add_tensors(hasher, tower.tensors());
  }
  for (const ModelFiles* files : all) {
    hasher.add(files != nullptr);
    if (files == nullptr) continue;
    files->gguf() != nullptr ? add_metadata(hasher, *files->gguf()) : add_configurations(hasher, files->path());
    add_tensors(hasher, files->tensors());
  }
  return hasher.finish();
}

Digest sample_files(const ModelFiles& files) {
  Hasher hasher;
  files.gguf() != nullptr ? add_metadata(hasher, *files.gguf()) : add_configurations(hasher, files.path());
  add_tensors(hasher, files.tensors(), true);
  return hasher.finish();
}

Digest build_identity() {
  Hasher hasher;
  for (const Bytes segment : own_code()) hasher.add(Hasher().add_bytes(segment).finish());
  // The C library's sines and exponentials may round differently from one version to the next.
  return hasher.add_text(gnu_get_libc_version()).finish();
}

Digest cache_identity(const Digest& files, const Model& model, const ops::Device& device,
                      const EngineOptions& options) {
  Hasher hasher;
  hasher.add(build_identity());
  // After its instruction set, a CPU's name counts its threads, which change no bit.
  const std::string name = device.name();
  hasher.add_text(name.substr(0, name.find(',')));
  hasher.add(files).add(options.rope_scale.value_or(0)).add(model.options().cache_type).add(model.has_mtp());
  return hasher.add(model.page_bytes()).add(model.state_bytes()).add(model.hidden_bytes()).finish();
}

}  // namespace outrider
