#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/memory/image_key.h"
#include "text/token.h"

namespace outrider {

// The first tokens of a prompt.
struct Prefix {
  std::span<const TokenId> tokens;
  std::string_view scope;            // prefixes of different scopes have nothing in common
  std::span<const ImageKey> images;  // in order; they may reach or lie beyond the tokens

  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] Prefix first(std::size_t count) const { return {tokens.first(count), scope, images}; }
  // Counts the tokens before the first token or image that differs.
  [[nodiscard]] int shared_with(const Prefix& other) const;
};

// A copy that outlives its request.
class OwnedPrefix {
 public:
  explicit OwnedPrefix(const Prefix& prefix)
      : tokens_(prefix.tokens.begin(), prefix.tokens.end()),
        scope_(prefix.scope),
        images_(prefix.images.begin(), prefix.images.end()) {}

  [[nodiscard]] Prefix view() const { return {tokens_, scope_, images_}; }

 private:
  std::vector<TokenId> tokens_;
  std::string scope_;
  std::vector<ImageKey> images_;
};

}  // namespace outrider
