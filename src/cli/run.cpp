#include "cli/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <future>
#include <random>
#include <utility>

#include "chat/prompt/images.h"
#include "chat/prompt/prompt_tokens.h"
#include "cli/chat_commands.h"
#include "cli/console.h"
#include "cli/figures.h"
#include "cli/line_editor.h"
#include "cli/load.h"
#include "cli/prompt_text.h"
#include "engine/updates.h"
#include "vision/image.h"

namespace outrider::cli {
namespace {

using std::chrono::milliseconds;

std::atomic<bool> interrupted = false;

void catch_interrupts() {
  // Without SA_RESTART, so that it also ends the line editor's read.
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
}

// Shows reasoning on stderr and the answer on stdout, and keeps both for the next turn.
class ReplyPrinter {
 public:
  void show(const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      if (event.kind == ReplyEvent::Kind::Reasoning) {
        reply_.reasoning += event.text;
        if (dims_) std::fputs("\x1b[2m", stderr);
        print(stderr, event.text);
        if (dims_) std::fputs("\x1b[0m", stderr);
      } else {
        if (reply_.content.empty()) end_line(stderr, reply_.reasoning);
        reply_.content += event.text;
        print(stdout, event.text);
      }
    }
  }

  Message finish() {
    if (reply_.content.empty()) end_line(stderr, reply_.reasoning);
    end_line(stdout, reply_.content);
    return std::move(reply_);
  }

 private:
  static void end_line(std::FILE* stream, const std::string& text) {
    if (!text.empty() && !text.ends_with('\n')) print(stream, "\n");
  }

  Message reply_{.role = Role::Assistant};
  bool dims_ = is_terminal(stderr);
};

PreparedRequest prepare(const RunningModel& model, const ChatState& state, const Arguments& arguments) {
  const ChatFormat& chat = model.chat;
  const RunOptions& options = arguments.run;
  const std::vector<Message>& messages = state.messages;
  Conversation conversation{.messages = messages,
                            .thinking = {.enabled = state.think, .budget = arguments.chat.think_budget},
                            .template_kwargs = arguments.chat.template_kwargs,
                            .max_tokens = options.max_tokens == -1 ? kNoCap : options.max_tokens,
                            .context_tokens = model.engine->context_tokens()};
  if (options.raw) {
    const std::string_view text = messages.back().content;
    refuse_far_too_long(chat.tokenizer(), {&text, 1}, *conversation.context_tokens);
    return chat.prepare_completion(chat.tokenizer().encode(text), conversation);
  }
  if (chat.settings().chat_template.empty()) {
    throw std::runtime_error("this model has no chat template; --raw continues a prompt without one");
  }
  std::string marks;
  for (const auto& image : state.images) marks += add_image(conversation, image);
  const auto first = std::ranges::find(conversation.messages, Role::User, &Message::role);
  if (first != conversation.messages.end()) first->content.insert(0, marks);
  return chat.prepare(conversation);
}

// Adds the reply and its figures to the state.
Summary answer(const RunningModel& model, ChatState& state, const Arguments& arguments) {
  const RunOptions& options = arguments.run;
  PreparedRequest prepared = prepare(model, state, arguments);
  const std::optional<int> cap = prepared.request.max_tokens;
  for (const std::string& line : prepared.notes) note(line);
  Sampling sampling = arguments.sampling.over(model.chat.settings().sampling);
  sampling.seed = options.seed.value_or(std::random_device()());
  prepared.request.sampling = sampling;

  ReplyPrinter printer;
  Updates updates(*model.engine, std::move(prepared.request));
  std::optional<Summary> summary;
  while (!summary) {
    for (TimedUpdate& timed : updates.take(milliseconds(50))) {
      printer.show(prepared.parser.push(timed.update.tokens));
      summary = std::move(timed.update.summary);
    }
    if (interrupted || prepared.parser.stopped()) updates.cancel();
  }
  // At a stop string the engine is cancelled, and the reply is whole.
  const FinishReason reason = prepared.parser.stopped() ? FinishReason::Stop : summary->reason;
  printer.show(prepared.parser.finish(summary->reason));
  state.messages.push_back(printer.finish());

  if (reason == FinishReason::Failed) throw std::runtime_error(summary->error);
  if (reason == FinishReason::Cancelled) note("stopped");
  if (reason == FinishReason::Length) {
    note(summary->generated_tokens == cap
             ? (options.max_tokens ? "stopped at --max-tokens" : "stopped at the model's own cap; -n -1 lifts it")
             : fmt::format("stopped at the end of the context of {} tokens", model.engine->context_tokens()));
  }
  state.figures = figures(*summary) + (sampling.temperature > 0 ? fmt::format(" | seed {}", sampling.seed) : "");
  return *summary;
}

ChatState opening(const Arguments& arguments) {
  ChatState state{.think = arguments.chat.think};
  if (!arguments.run.system.empty()) state.messages.push_back({.role = Role::System, .content = arguments.run.system});
  return state;
}

void attach(const RunningModel& model, const std::vector<std::string>& files, const Arguments& arguments,
            ChatState& state) {
  for (std::size_t i = 0; i < files.size(); ++i) {
    state.images.push_back(model.engine->image_reader()->read(files[i], arguments.run.images[i]));
    state.images.back()->check("");
  }
}

void chat(const RunningModel& model, ChatState& state, const Arguments& arguments) {
  note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.");
  LineEditor editor;
  catch_interrupts();
  for (std::optional<std::string> typed; !state.ended && (typed = editor.read_message());) {
    interrupted = false;
    if (is_chat_command(*typed)) {
      if (const std::string said = obey_chat_command(*typed, state); !said.empty()) print(stderr, said + "\n");
    } else if (!typed->empty()) {
      state.messages.push_back({.role = Role::User, .content = *typed});
      try {
        note(short_figures(answer(model, state, arguments)));
      } catch (const PromptTooLong& error) {
        state.messages.pop_back();
        note(fmt::format("{}; send less, or /clear", error.what()));
      } catch (const std::invalid_argument& error) {
        state.messages.pop_back();
        note(error.what());
      }
    }
  }
}

std::string whole_prompt(const std::optional<std::string>& given) {
  std::string prompt = given.value_or("");
  if (!is_terminal(stdin)) {
    // ssh and job runners leave a pipe open that never gets input, and nothing tells it from a slow program's.
    std::future<std::string> reading = std::async(std::launch::async, read_prompt, stdin, "standard input");
    if (reading.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
      note("waiting for the end of standard input; if nothing is to come, run with </dev/null");
    }
    if (const std::string piped = reading.get(); !piped.empty()) prompt += (prompt.empty() ? "" : "\n\n") + piped;
  }
  if (prompt.empty()) throw UsageError("the prompt is empty; give one with -p or pipe it in, or chat on a terminal");
  return prompt;
}

}  // namespace

void run(const Arguments& arguments) {
  if (arguments.log_level) set_log_level(*arguments.log_level);
  std::vector<std::string> files(arguments.run.images.size());
  std::ranges::transform(arguments.run.images, files.begin(), read_image_file);
  ChatState state = opening(arguments);
  const bool chats = !arguments.run.prompt && is_terminal(stdin);
  if (!chats) state.messages.push_back({.role = Role::User, .content = whole_prompt(arguments.run.prompt)});
  EngineOptions engine = arguments.engine;
  engine.max_requests = 1;
  const hub::LocalModel local = fetch_loadable(arguments.model, engine, false, arguments.chat);
  const RunningModel model = load_model(local, engine, arguments.chat);
  attach(model, files, arguments, state);
  if (chats) return chat(model, state, arguments);
  answer(model, state, arguments);
  note(state.figures);
}

}  // namespace outrider::cli
