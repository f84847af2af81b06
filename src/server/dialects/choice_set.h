// One reply of Chat Completions or Completions. Each of its choices has a writer of its own, and they share this.
#pragma once

#include <cstdint>
#include <string>

#include "server/dialects/reply_json.h"

namespace outrider {

class ChoiceSet {
 public:
  // `object` names the kind of the reply, or of each of its chunks.
  ChoiceSet(const Field& body, const Job& job, std::string model, std::string id, std::string object);

  [[nodiscard]] Json chunk(Json choice) const { return envelope(Json::array({std::move(choice)})); }
  // `choice` is the whole of one, or in a stream its last piece. The one that ends last brings the totals, and ends the
  // stream or gives the whole body.
  std::string finish(Json choice, const Outcome& outcome);

 private:
  [[nodiscard]] Json envelope(Json choices) const;
  void count(int index, const Outcome& outcome);

  bool stream_;
  bool usage_apart_;
  int choices_per_prompt_;
  int choices_;
  std::string model_;
  std::string id_;
  std::string object_;
  std::int64_t created_ = unix_seconds();
  Json finished_ = Json::array();  // by index, unless they are streamed
  Outcome total_{.choices = 0};
};

}  // namespace outrider
