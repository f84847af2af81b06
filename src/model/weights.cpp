#include "model/weights.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "model/checkpoint/settings.h"
#include "model/draft/block_model.h"
#include "ops/offload.h"

namespace outrider {
namespace {

// Lets go of pages of a mapped file, which are read again if they are needed.
void release_pages(std::span<const std::byte> mapped) {
  static const std::size_t page = sysconf(_SC_PAGESIZE);
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(mapped.data()) % page;
  if (mapped.size() <= skipped) return;
  madvise(const_cast<std::byte*>(mapped.data() + skipped), (mapped.size() - skipped) / page * page, MADV_DONTNEED);
}

class Loader {
 public:
  Loader(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host)
      : config_(checkpoint.config()), options_(options), table_(checkpoint), arena_(arena), host_(host) {}

  Weights load() {
    const auto attention_layers = std::ranges::count(config_.layers, Mixer::Attention) + (options_.mtp ? 1 : 0);
    weights_.page_bytes = attention_layers * ops::layer_page_bytes(config_.attention, options_.cache_type);
    if (options_.draft != nullptr) {
      weights_.page_bytes += BlockModel::page_bytes(options_.draft->config(), options_.cache_type);
    }
    frequencies_ = arena_.store(rotation_frequencies(config_.attention.rotary_size, config_.rope_base));
    weights_.embedding = matrix(Tensor::Embedding, !config_.tied_head);
    weights_.head = config_.tied_head ? weights_.embedding : matrix(Tensor::Head);
    weights_.final_norm = values(Tensor::FinalNorm);
    for (const Mixer mixer : config_.layers) {
      weights_.layers.push_back(layer(mixer));
      ++layer_;
    }
    if (options_.mtp) {
      LayerWeights mtp_layer = layer(Mixer::Attention);
      std::get<ops::Attention>(mtp_layer.mixer).first_key = 1;
      weights_.mtp = {.token_norm = values(Tensor::MtpTokenNorm),
                      .hidden_norm = values(Tensor::MtpHiddenNorm),
                      .join = matrix(Tensor::MtpJoin),
                      .layer = std::move(mtp_layer),
                      .final_norm = values(Tensor::MtpFinalNorm)};
    }
    return std::move(weights_);
  }

 private:
  const float* values(Tensor tensor) { return arena_.store(table_.values(tensor, layer_)); }

  ops::Matrix matrix(Tensor tensor, bool may_be_on_host = false) {
    const StoredMatrices stored =
        arena_.is_counting() ? table_.shapes(tensor, layer_) : table_.matrices(tensor, layer_);
    const MatrixData& first = stored.pieces.front();
    Arena& arena = may_be_on_host && options_.offload ? host_ : arena_;
    const ops::Matrix result = arena.take_matrix(first.type, stored.rows, first.columns, stored.count);
    if (arena.is_counting()) return result;
    write_matrices(arena.device(), result, stored);
    if (options_.offload) std::ranges::for_each(stored.mapped, release_pages);  // or the host would hold them twice
    return result;
  }

  LayerWeights layer(Mixer mixer) {
    LayerWeights result{.mixer_norm = values(Tensor::MixerNorm), .feed_forward_norm = values(Tensor::FeedForwardNorm)};
    if (mixer == Mixer::Attention) {
      result.mixer_in = {matrix(Tensor::Query), matrix(Tensor::Key), matrix(Tensor::Value)};
      result.mixer = attention();
      result.mixer_out = matrix(Tensor::AttentionOut);
    } else {
      result.mixer_in = {matrix(Tensor::DeltaQkv), matrix(Tensor::DeltaZ), matrix(Tensor::DeltaA),
                         matrix(Tensor::DeltaB)};
      result.mixer = delta_rule();
      result.mixer_out = matrix(Tensor::DeltaOut);
    }
    if (config_.experts == 0) {
      result.feed_forward = ops::FeedForward{matrix(Tensor::Gate), matrix(Tensor::Up), matrix(Tensor::Down)};
    } else {
      result.feed_forward = experts(result.feed_forward_norm);
    }
    return result;
  }

  ops::Experts experts(const float* norm) {
    ops::Experts op{
        .in_norm = norm,
        .router = matrix(Tensor::Router),
        .active = config_.active_experts,
        .routed = {matrix(Tensor::ExpertGate, true), matrix(Tensor::ExpertUp, true), matrix(Tensor::ExpertDown, true)},
        .shared_gate = matrix(Tensor::SharedWeight),
        .shared = {matrix(Tensor::SharedGate), matrix(Tensor::SharedUp), matrix(Tensor::SharedDown)}};
    if (options_.offload && !arena_.is_counting()) arena_.device().offload()->add_experts(op.router, op.routed);
    for (const auto& [type, crossovers] : options_.tuning) {
      if (type == op.routed.gate.type) op.crossovers.gate_up_rows = crossovers.gate_up_rows;
      if (type == op.routed.down.type) op.crossovers.down_rows = crossovers.down_rows;
    }
    return op;
  }

  ops::Attention attention() {
    const ops::Attention op{.shape = config_.attention,
                            .query_norm = config_.is_hybrid() ? values(Tensor::QueryNorm) : nullptr,
                            .key_norm = config_.is_hybrid() ? values(Tensor::KeyNorm) : nullptr,
                            .epsilon = config_.epsilon,
                            .frequencies = frequencies_,
                            .page_bytes = weights_.page_bytes,
                            .page_offset = page_offset_,
                            .cache_type = options_.cache_type};
    page_offset_ += ops::layer_page_bytes(config_.attention, options_.cache_type);
    return op;
  }

  ops::DeltaRule delta_rule() {
    const ops::DeltaRule op{.shape = config_.delta,
                            .convolution = values(Tensor::Convolution),
                            .decay = values(Tensor::Decay),
                            .dt_bias = values(Tensor::DtBias),
                            .norm = values(Tensor::DeltaNorm),
                            .epsilon = config_.epsilon,
                            .state_offset = weights_.delta_bytes.state,
                            .pending_offset = weights_.delta_bytes.pending};
    const ops::DeltaBytes bytes = arena_.device().delta_bytes(config_.delta);
    weights_.delta_bytes.state += bytes.state;
    weights_.delta_bytes.pending += bytes.pending;
    return op;
  }

  const ModelConfig& config_;
  const ModelOptions& options_;
  TensorTable table_;
  Arena& arena_;
  Arena& host_;
  Weights weights_;
  const float* frequencies_ = nullptr;
  int layer_ = 0;
  std::size_t page_offset_ = 0;
};

}  // namespace

void write_matrices(ops::Device& device, const ops::Matrix& to, const StoredMatrices& from) {
  int index = 0;
  for (const MatrixData& piece : from.pieces) {
    device.write_matrix(to, index, 0, piece);
    index += piece.rows / from.rows;
  }
}

Weights load_weights(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host) {
  return Loader(checkpoint, options, arena, host).load();
}

}  // namespace outrider
