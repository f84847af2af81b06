// What the chat dialects read alike. Each takes the others' spellings too.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/dialects/dialect.h"
#include "server/dialects/format_fields.h"
#include "server/dialects/history.h"
#include "server/dialects/sampling_fields.h"

namespace outrider {

inline constexpr int kMaxTopLogprobs = 20;

// A chat request being read: its settings on construction, then its history by the dialect, then finish().
class ChatRequestReader {
 public:
  // `honoured` is as for refuse_unsupported().
  ChatRequestReader(const Field& body, const ServedModel& model, FieldNames honoured = {});
  ChatRequestReader(const ChatRequestReader&) = delete;
  ChatRequestReader& operator=(const ChatRequestReader&) = delete;

  History& history() { return history_; }
  Conversation& conversation() { return conversation_; }
  // From a response_format or its like.
  void set_format(const Field& format, bool strict_by_default);

  ClientTools finish();
  // After finish(). The dialect adds the writer.
  [[nodiscard]] Job prepare() const;

 private:
  void add_instruction(std::string text);
  void read_tool_choice(const ClientTools& tools);

  Field body_;
  const ServedModel& model_;
  Conversation conversation_;
  History history_;
  AskedFormat format_;
  std::vector<std::string> notes_;
};

// Adds the request's sampling, and what it says about the form of the reply. `prepare` is called for each choice.
Job make_job(const Field& body, const ServedModel& model, std::function<PreparedRequest(int prompt)> prepare);

std::string read_effort(const Field& field);
// Refuses the fields that only a chat can honour.
void refuse_chat_fields(const Field& body);

}  // namespace outrider
