// What a cached page or snapshot depends on, besides its prompt. Two engines share entries on disk only if all of it
// agrees.
#pragma once

#include <filesystem>
#include <span>

#include "engine/memory/hashes.h"
#include "engine/options.h"
#include "model/checkpoint/model_files.h"
#include "model/model.h"

namespace outrider {

// Reads every weight and setting, since neither a file's name nor its date tells what it holds. Nulls are skipped.
Digest digest_files(std::span<const ModelFiles* const> all, const std::filesystem::path& mmproj = {});

// Reads every setting, name and shape, but only the first bytes of some tensors. It tells models apart, but finds no
// damage.
Digest sample_files(const ModelFiles& files);

// Of this program's code and its C library.
Digest build_identity();

// `files` is from digest_files(), for the model and all that was loaded with it.
Digest cache_identity(const Digest& files, const Model& model, const ops::Device& device, const EngineOptions& options);

}  // namespace outrider
