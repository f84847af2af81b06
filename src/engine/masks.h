#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"
#include "model/model.h"

namespace outrider {

// The masks of one step's draws: filled on the host, and uploaded together. Adding one gives its Draw::allowed.
class Masks {
 public:
  Masks(Model& model, ops::Device& device);

  void clear() { used_ = 0; }
  // Where the constraint allows no token, the first gives nothing and the second throws.
  std::optional<ops::Handle> add(Constraint& constraint);
  ops::Handle add_required(Constraint& constraint);
  ops::Handle add_only(TokenId token);
  void upload();

 private:
  std::span<std::uint32_t> next() { return std::span(host_).subspan(used_ * words_, words_); }

  ops::Device& device_;
  std::size_t words_;
  int token_count_;
  std::vector<std::uint32_t> host_;
  ops::Buffer buffer_;
  ops::Handle masks_;
  int used_ = 0;
};

}  // namespace outrider
