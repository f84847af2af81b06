#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/model_files.h"
#include "text/token.h"

namespace outrider {

// A target model's files, mapped and checked. Opening reads no weights.
class Checkpoint : public ModelFiles {
 public:
  // `rope_scale` is a factor for YaRN, in place of the files' own. Throws FileError if anything is missing, corrupt or
  // not supported, except in a companion file.
  explicit Checkpoint(const std::filesystem::path& location, std::optional<double> rope_scale = {});

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  // The same files under another convention, such as another RoPE base. No shape may differ.
  [[nodiscard]] Checkpoint with_config(const ModelConfig& config) const {
    Checkpoint copy = *this;
    copy.config_ = config;
    return copy;
  }
  // The companion file that gave the MTP weights. It is empty if the model's own files hold them, or none does.
  [[nodiscard]] const std::filesystem::path& mtp_path() const { return mtp_path_; }
  // A clause for the user, if config().has_mtp is false.
  [[nodiscard]] const std::string& why_no_mtp() const { return why_no_mtp_; }
  // Lines for the user, on whatever was not simply read from the files.
  [[nodiscard]] std::vector<std::string> notes() const;

  // The tokens that end a reply.
  [[nodiscard]] const std::vector<TokenId>& stop_tokens() const { return stop_tokens_; }

 private:
  void look_for_mtp();
  void find_mtp_companion();
  void read_stop_tokens(const Gguf& file);
  void read_stop_tokens(const std::filesystem::path& folder);
  void add_stop_tokens(const std::vector<std::int64_t>& tokens);

  ModelConfig config_;
  std::filesystem::path mtp_path_;
  std::string why_no_mtp_ = "the model has no MTP weights";
  std::vector<TokenId> stop_tokens_;
};

}  // namespace outrider
