#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/model.h"

namespace outrider {

constexpr int pages_for(int tokens) { return (tokens + ops::kPageTokens - 1) / ops::kPageTokens; }
constexpr int whole_pages(int tokens) { return tokens / ops::kPageTokens * ops::kPageTokens; }
// Parts of one allocation are as aligned as it is.
constexpr std::size_t aligned(std::size_t bytes) { return (bytes + 255) / 256 * 256; }

// So many requests have pending rows for the largest tree. A step could not fill those of more, so the others have a
// few rows each, of a set that they share.
inline constexpr int kUsualRequests = 64;
inline constexpr int kCrowdTreeRows = 4;
inline constexpr int kCrowdSharing = ops::kMaxTreeRows / kCrowdTreeRows;

// A request's state is the device memory that it has besides its KV cache pages. These are offsets in one whole state.
// The ring of hidden states comes first. At a multiple of kPageTokens the ring's last row is the latest, so that row
// and the recurrent state after it together are a snapshot.
struct RequestStateLayout {
  RequestStateLayout(const ModelSizes& sizes, bool keeps_hidden, int vocabulary, int context_tokens)
      : hidden_row(keeps_hidden ? sizes.hidden : 0),
        recurrent(kHiddenRingRows * hidden_row),
        priors(recurrent + sizes.state),
        page_table(priors + vocabulary * sizeof(ops::TokenPrior)),
        pending(aligned(page_table + pages_for(context_tokens) * sizeof(std::int32_t))),
        bytes(pending + sizes.pending),
        pending_layers(sizes.pending_layers) {}

  [[nodiscard]] std::size_t snapshot() const { return recurrent - hidden_row; }
  [[nodiscard]] std::size_t snapshot_bytes() const { return priors - snapshot(); }
  [[nodiscard]] std::size_t pending_row_bytes() const {
    return pending_layers > 0 ? (bytes - pending) / pending_layers / ops::kMaxTreeRows : 0;
  }

  std::size_t hidden_row;
  std::size_t recurrent;
  std::size_t priors;
  std::size_t page_table;
  std::size_t pending;  // [pending_layers, kMaxTreeRows] rows
  std::size_t bytes;
  int pending_layers;
};

static_assert(ops::kPageTokens % kHiddenRingRows == 0);

// Where the parts of one block of RequestStateLayout are.
struct StateBlock {
  std::byte* data = nullptr;  // all that comes before the pending rows
  int tree_rows = 0;          // that it has of each layer's pending rows
  std::byte* priors = nullptr;
  ops::Handle priors_handle;
  SequenceHandles handles;
};

struct Swap;

// The device memory that a request holds. Only Residency changes it.
class RequestMemory {
 public:
  [[nodiscard]] bool resident() const { return state_.data != nullptr; }
  // The block is another one after a pause.
  [[nodiscard]] const StateBlock& state() const { return state_; }
  [[nodiscard]] std::span<const std::int32_t> pages() const { return pages_; }
  // They point at this object, which must stay where it is.
  [[nodiscard]] SequenceHandles handles() const {
    SequenceHandles handles = state_.handles;
    handles.page_ids = &pages_;
    return handles;
  }
  // The tokens of the prompt that came from the prefix cache.
  [[nodiscard]] int cached_tokens() const { return cached_tokens_; }

 private:
  friend class Residency;

  StateBlock state_;
  std::vector<std::int32_t> pages_;
  std::shared_ptr<Swap> swap_;    // while the request is paused, or on its way back
  std::int64_t put_off_at_ = -1;  // the copies that had ended when admit() last said Later
  int cached_tokens_ = 0;
};

}  // namespace outrider
