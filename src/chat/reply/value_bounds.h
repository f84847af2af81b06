// Finds where a freely written value ends. The model may leave tags out, double them or invent them, and the value may
// be a file that holds such tags itself. The usual ending is known at once. Anything else waits for the whole reply, in
// which tags that the value opens and closes again are told from those of the call.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "chat/reply/call_tags.h"

namespace outrider {

class ValueBounds {
 public:
  struct Ending {
    std::size_t value_end = 0;
    std::size_t markup_end = 0;
    bool ends_call = false;  // otherwise the next argument's tag is at `markup_end`
  };

  // `opening` is the value's tag. `is_awaited` says whether a key is one of the tool's that has not come yet.
  ValueBounds(const ReplyText& reply, const CallTag& opening, std::string key,
              std::function<bool(std::string_view)> is_awaited);

  std::optional<Ending> find(const ReplyText& reply);
  // While there is no ending, how far the text surely belongs to the value.
  [[nodiscard]] std::size_t sure_end(const ReplyText& reply) const;

 private:
  class Balance;

  [[nodiscard]] bool may_close_value(const CallTag& tag) const;
  [[nodiscard]] std::optional<Ending> judge(const ReplyText& reply, const TagRun& run) const;
  [[nodiscard]] std::size_t first_markup(std::string_view text, const TagRun& run, bool ends_call) const;
  [[nodiscard]] std::size_t before_framing(std::string_view text, std::size_t at) const;
  [[nodiscard]] bool begins_line(std::string_view text, std::size_t at) const;

  std::string key_;
  std::function<bool(std::string_view)> is_awaited_;
  bool has_own_tags_;    // as in <path>a.txt</path>
  std::string framing_;  // the line break and the indentation before the value's tag
  std::size_t begin_;
  std::size_t scanned_;
  bool needs_whole_ = false;
};

}  // namespace outrider
