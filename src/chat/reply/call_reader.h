// Readers of one call:
//
//   <tool_call>
//   <function=NAME>
//   <parameter=KEY>
//   VALUE
//   </parameter>
//   </function>
//   </tool_call>
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "chat/jinja/value.h"
#include "chat/reply/call_writer.h"

namespace outrider {
namespace grammar {
struct Grammar;
}  // namespace grammar

// A reply as far as it has come.
struct ReplyText {
  std::string_view text;
  bool is_whole = false;
  bool turn_ended = false;  // it is whole, and was not cut off
};

class CallReader {
 public:
  enum class Status : std::uint8_t {
    Open,  // of a whole reply: the call was cut off
    NoCall,
    Closed,
  };

  CallReader(const CallReader&) = delete;
  CallReader& operator=(const CallReader&) = delete;
  virtual ~CallReader() = default;

  // Reads on. It decides nothing that more text could change, and a call that it has announced stays one.
  virtual Status read(const ReplyText& reply) = 0;
  // Of a closed call, where its markup ends.
  [[nodiscard]] std::size_t position() const { return position_; }
  CallWriter& writer() { return writer_; }

 protected:
  CallReader(const jinja::Variables& schemas, std::size_t begin) : schemas_(schemas), position_(begin) {}

  const jinja::Variables& schemas_;  // of the tools, by name
  std::size_t position_;
  CallWriter writer_;
};

// Both begin after <tool_call>. The first reads what the model wrote freely, and mends its slips. The second reads a
// call exactly as the grammar that held it did.
std::unique_ptr<CallReader> read_free_call(const jinja::Variables& schemas, std::size_t begin);
std::unique_ptr<CallReader> read_constrained_call(const jinja::Variables& schemas, const grammar::Grammar& grammar,
                                                  std::size_t begin);

}  // namespace outrider
