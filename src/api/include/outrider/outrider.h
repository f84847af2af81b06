// Outrider inside another program: load a model, submit chats, stream the replies, cancel them. Needs C++17.
//
// A mistake in a request is a std::invalid_argument, and any other failure a std::runtime_error. Each says why in one
// line. Later versions may add fields at the end of a struct, and values to an enum.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace outrider {

struct LlmOptions {
  enum class Device : std::uint8_t { Auto, Cpu, Cuda };

  Device device = Device::Auto;
  int threads = 0;                    // 0 chooses by the cores and the memory bandwidth
  std::optional<int> context_tokens;  // of a prompt and its reply; without it, the model's own or what fits
  int max_requests = 8;               // that run at once, up to 256; 256 more may wait
  bool images = true;                 // load the vision tower, if the model has one
  int image_max_tokens = 4096;        // from 256 to 16,384; a larger image is scaled down
};

struct ChatMessage {
  enum class Role : std::uint8_t { System, User, Assistant };

  Role role = Role::User;
  std::string content;
  std::vector<std::string> images{};  // the bytes of JPEG, PNG, WebP or GIF files, which are shown before the content
};

// What is left out is as the model recommends.
struct ChatRequest {
  std::vector<ChatMessage> messages;
  std::optional<int> max_tokens;     // without it, the model's own cap or the rest of the context
  std::optional<float> temperature;  // 0 is greedy
  std::optional<int> top_k;          // 0 keeps all
  std::optional<float> top_p;
  std::optional<std::uint64_t> seed;  // without it, one is drawn
  std::optional<bool> think;
  std::vector<std::string> stop;  // strings that end the answer, and are left out of it
  std::string json_schema;        // if not empty, the answer is held to it
};

struct ChatPiece {
  std::string text;  // valid UTF-8, never empty
  bool is_reasoning = false;
};

struct ChatResult {
  enum class End : std::uint8_t { Stop, Length, Cancelled };

  End end = End::Stop;
  int prompt_tokens = 0;
  int cached_tokens = 0;  // of the prompt
  int reply_tokens = 0;
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;
  std::uint64_t seed = 0;  // with the same request, it repeats the reply
};

// One reply, which is generated whether or not it is read. Destroying it cancels it.
class ChatStream {
 public:
  ChatStream(ChatStream&&) noexcept;
  ChatStream& operator=(ChatStream&&) noexcept;
  ~ChatStream();

  // Waits for the next piece, and gives nothing once the reply has ended. For one thread at a time.
  std::optional<ChatPiece> next();
  // Any thread may call it, at any time. next() then gives what is already written, and ends.
  void cancel();
  // Throws std::logic_error until next() has given nothing.
  [[nodiscard]] const ChatResult& result() const;

 private:
  friend class Llm;
  class State;
  explicit ChatStream(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// A loaded model. Any thread may use it. It is unloaded when its last copy and its last stream are gone.
class Llm {
 public:
  // `model` is a GGUF file, a folder or a name on a hub, as on the command line. What is missing is downloaded.
  explicit Llm(const std::string& model, const LlmOptions& options = {});

  // Does not wait for the model. Requests run side by side, and that never changes their text.
  [[nodiscard]] ChatStream submit(const ChatRequest& request) const;

  [[nodiscard]] int context_tokens() const;
  // What is off or smaller than asked, and why, such as the reason for running on the CPU. One line each.
  [[nodiscard]] const std::vector<std::string>& notes() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace outrider
