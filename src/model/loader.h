#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "model/checkpoint/tensor_table.h"
#include "model/decoder.h"
#include "model/model.h"
#include "model/shards/cutter.h"

namespace outrider {

enum class Placement : std::uint8_t { Device, Host, Streamed };

// Brings the weights of a target or a draft to the device. With an arena that only counts, it reads no matrix.
class Loader {
 public:
  using Place = std::function<Placement(Tensor, int layer)>;

  // Each layer that it loads declares its state in `state`. `host` takes the matrices that `place` puts there. With
  // `quantise`, which only a draft may suffer, float matrices become Q8_0.
  Loader(const ModelFiles& files, const DecoderConfig& config, const ModelOptions& options, StateLayout& state,
         Arena& arena, Arena& host, Place place, bool quantise = false);

  TensorTable& table() { return table_; }
  // This and the next two give only the rank's part of a tensor that ranks share.
  StoredMatrices stored(Tensor tensor, int layer = 0);
  // Gives null for a tensor that the model does not have.
  const float* values(Tensor tensor, int layer = 0);
  ops::Matrix matrix(Tensor tensor, int layer = 0);
  // Puts single matrices of one shape one above the other. If their types differ, all become Q8_0.
  ops::Matrix stacked(const std::vector<StoredMatrices>& matrices);
  LayerWeights layer(int index);
  // It is empty in a model with one residual stream, and has no `inject` unless that is named.
  ops::StreamMixer stream_mixer(const float* norm, Tensor down, Tensor up, int layer,
                                std::optional<Tensor> inject = {});

 private:
  ops::Matrix as_shard(ops::Matrix matrix, Tensor tensor, Arena& arena);
  ResidualWeights residual(Tensor norm, Tensor conv_base, Tensor conv_deltas, int layer);
  ops::Attention attention(int layer);
  ops::Matrix indexer_matrix(int layer);
  void add_indexer(int layer, LayerWeights& weights);
  ops::DeltaRule delta_rule(int layer);
  ops::FeedForward offloaded(const ops::Matrix& router, int layer);
  ops::Experts experts(int layer);

  const ModelFiles& files_;
  TensorTable table_;
  const DecoderConfig& config_;
  const ModelOptions& options_;
  Cutter cutter_;
  StateLayout& state_;
  Arena& arena_;
  Arena& host_;
  Place place_;
  bool quantise_;
  const float* frequencies_;
};

// Lets go of pages of a mapped file, which are read again if they are needed.
void release_pages(std::span<const std::byte> mapped);
void write_matrices(ops::Device& device, const ops::Matrix& to, const StoredMatrices& from);
// Fills `out` with rows of `from` in this type: the chosen ones, or the first ones if none is chosen.
void convert_rows(const MatrixData& from, WeightType type, std::span<std::byte> out, std::span<const TokenId> chosen);
std::vector<std::byte> converted(const MatrixData& from, WeightType type);

}  // namespace outrider
