#include "model/checkpoint/tensor_names.h"

#include <array>

namespace outrider {
namespace {

using D = Dimensions;
using P = Part;
using T = Tensor;
using enum TensorEntry::Storage;

// clang-format off
constexpr auto kEntries = std::to_array<TensorEntry>({
  {T::Embedding,               P::Embedding,    "token_embd.weight",             "embed_tokens.weight",                                     &D::vocabulary,    &D::width},
  {T::FinalNorm,               P::FinalNorm,    "output_norm.weight",            "norm.weight",                                             &D::one,           &D::width, Norm},
  {T::LmHead,                  P::LmHead,       "output.weight",                 "lm_head.weight",                                          &D::head_rows,     &D::width},
  {T::MixerNorm,               P::Norms,        "attn_norm.weight",              "input_layernorm.weight",                                  &D::one,           &D::width, Norm},
  {T::FeedForwardNorm,         P::Norms,        "post_attention_norm.weight",    "post_attention_layernorm.weight",                         &D::one,           &D::width, Norm},
  {T::FeedForwardNorm,         P::Norms,        "ffn_norm.weight",               "post_attention_layernorm.weight",                         &D::one,           &D::width, Norm},
  {T::Query,                   P::Attention,    "attn_q.weight",                 "self_attn.q_proj.weight",                                 &D::queries,       &D::width},
  {T::Key,                     P::Attention,    "attn_k.weight",                 "self_attn.k_proj.weight",                                 &D::keys,          &D::width},
  {T::Value,                   P::Attention,    "attn_v.weight",                 "self_attn.v_proj.weight",                                 &D::keys,          &D::width},
  {T::AttentionOut,            P::Attention,    "attn_output.weight",            "self_attn.o_proj.weight",                                 &D::width,         &D::attended},
  {T::QueryNorm,               P::QkNorms,      "attn_q_norm.weight",            "self_attn.q_norm.weight",                                 &D::one,           &D::head_size, Norm},
  {T::KeyNorm,                 P::QkNorms,      "attn_k_norm.weight",            "self_attn.k_norm.weight",                                 &D::one,           &D::head_size, Norm},
  {T::DeltaQkv,                P::DeltaNet,     "attn_qkv.weight",               "linear_attn.in_proj_qkv.weight",                          &D::channels,      &D::width},
  {T::DeltaZ,                  P::DeltaNet,     "attn_gate.weight",              "linear_attn.in_proj_z.weight",                            &D::delta_values,  &D::width},
  {T::DeltaA,                  P::DeltaNet,     "ssm_alpha.weight",              "linear_attn.in_proj_a.weight",                            &D::value_heads,   &D::width},
  {T::DeltaB,                  P::DeltaNet,     "ssm_beta.weight",               "linear_attn.in_proj_b.weight",                            &D::value_heads,   &D::width},
  {T::Convolution,             P::DeltaNet,     "ssm_conv1d.weight",             "linear_attn.conv1d.weight",                               &D::channels,      &D::kernel},
  {T::Decay,                   P::DeltaNet,     "ssm_a",                         "linear_attn.A_log",                                       &D::one,           &D::value_heads, Logarithm},
  {T::DtBias,                  P::DeltaNet,     "ssm_dt.bias",                   "linear_attn.dt_bias",                                     &D::one,           &D::value_heads},
  {T::DtBias,                  P::DeltaNet,     "ssm_dt",                        "linear_attn.dt_bias",                                     &D::one,           &D::value_heads},
  {T::DeltaNorm,               P::DeltaNet,     "ssm_norm.weight",               "linear_attn.norm.weight",                                 &D::one,           &D::delta_head},
  {T::DeltaOut,                P::DeltaNet,     "ssm_out.weight",                "linear_attn.out_proj.weight",                             &D::width,         &D::delta_values},
  {T::Gate,                    P::Dense,        "ffn_gate.weight",               "mlp.gate_proj.weight",                                    &D::inner,         &D::width},
  {T::Up,                      P::Dense,        "ffn_up.weight",                 "mlp.up_proj.weight",                                      &D::inner,         &D::width},
  {T::Down,                    P::Dense,        "ffn_down.weight",               "mlp.down_proj.weight",                                    &D::width,         &D::inner},
  {T::Router,                  P::Moe,          "ffn_gate_inp.weight",           "mlp.gate.weight",                                         &D::experts,       &D::width},
  {T::ExpertGate,              P::Experts,      "ffn_gate_exps.weight",          "mlp.experts.gate_proj",                                   &D::expert_inner,  &D::width, Plain, &D::experts},
  {T::ExpertUp,                P::Experts,      "ffn_up_exps.weight",            "mlp.experts.up_proj",                                     &D::expert_inner,  &D::width, Plain, &D::experts},
  {T::ExpertDown,              P::Experts,      "ffn_down_exps.weight",          "mlp.experts.down_proj",                                   &D::width,         &D::expert_inner, Plain, &D::experts},
  {T::SharedWeight,            P::Moe,          "ffn_gate_inp_shexp.weight",     "mlp.shared_expert_gate.weight",                           &D::one,           &D::width},
  {T::SharedGate,              P::Moe,          "ffn_gate_shexp.weight",         "mlp.shared_expert.gate_proj.weight",                      &D::inner,         &D::width},
  {T::SharedUp,                P::Moe,          "ffn_up_shexp.weight",           "mlp.shared_expert.up_proj.weight",                        &D::inner,         &D::width},
  {T::SharedDown,              P::Moe,          "ffn_down_shexp.weight",         "mlp.shared_expert.down_proj.weight",                      &D::width,         &D::inner},
  {T::MtpInput,                P::PlainMtp,     "nextn.eh_proj.weight",          "mtp.fc.weight",                                           &D::width,         &D::inputs},
  {T::MtpTokenNorm,            P::Mtp,          "nextn.enorm.weight",            "mtp.pre_fc_norm_embedding.weight",                        &D::one,           &D::width, Norm},
  {T::MtpHiddenNorm,           P::Mtp,          "nextn.hnorm.weight",            "mtp.pre_fc_norm_hidden.weight",                           &D::one,           &D::residual, Norm},
  {T::MtpFinalNorm,            P::PlainMtp,     "nextn.shared_head_norm.weight", "mtp.norm.weight",                                         &D::one,           &D::width, Norm},
  {T::MtpFinalNorm,            P::PlainMtp,     "nextn.shared_head_norm.weight", "mtp.shared_head.norm.weight",                             &D::one,           &D::width, Norm},
  {T::MixerNorm,               P::Streams,      "hc_attn_norm.weight",           "attn_hyper_connection.hc_norm.weight",                    &D::one,           &D::residual, Norm},
  {T::MixerStreamDown,         P::Streams,      "hc_attn_down.weight",           "attn_hyper_connection.input_mix_weight_down.weight",      &D::stream_rank,   &D::residual},
  {T::MixerStreamUp,           P::Streams,      "hc_attn_up.weight",             "attn_hyper_connection.input_mix_weight_up.weight",        &D::residual,      &D::stream_rank},
  {T::MixerStreamInject,       P::Streams,      "hc_attn_inject.weight",         "attn_hyper_connection.block_inject_weight.weight",        &D::streams,       &D::residual},
  {T::FeedForwardNorm,         P::Streams,      "hc_ffn_norm.weight",            "mlp_hyper_connection.hc_norm.weight",                     &D::one,           &D::residual, Norm},
  {T::FeedForwardStreamDown,   P::Streams,      "hc_ffn_down.weight",            "mlp_hyper_connection.input_mix_weight_down.weight",       &D::stream_rank,   &D::residual},
  {T::FeedForwardStreamUp,     P::Streams,      "hc_ffn_up.weight",              "mlp_hyper_connection.input_mix_weight_up.weight",         &D::residual,      &D::stream_rank},
  {T::FeedForwardStreamInject, P::Streams,      "hc_ffn_inject.weight",          "mlp_hyper_connection.block_inject_weight.weight",         &D::streams,       &D::residual},
  {T::FinalNorm,               P::FinalStreams, "output_hc_norm.weight",         "hyper_connection_mixer.hc_norm.weight",                   &D::one,           &D::residual, Norm},
  {T::FinalStreamDown,         P::FinalStreams, "output_hc_down.weight",         "hyper_connection_mixer.input_mix_weight_down.weight",     &D::stream_rank,   &D::residual},
  {T::FinalStreamUp,           P::FinalStreams, "output_hc_up.weight",           "hyper_connection_mixer.input_mix_weight_up.weight",       &D::residual,      &D::stream_rank},
  {T::MtpFinalNorm,            P::StreamMtp,    "nextn.hc_head_norm.weight",     "mtp.hyper_connection_mixer.hc_norm.weight",               &D::one,           &D::residual, Norm},
  {T::MtpFinalStreamDown,      P::StreamMtp,    "nextn.hc_head_down.weight",     "mtp.hyper_connection_mixer.input_mix_weight_down.weight", &D::stream_rank,   &D::residual},
  {T::MtpFinalStreamUp,        P::StreamMtp,    "nextn.hc_head_up.weight",       "mtp.hyper_connection_mixer.input_mix_weight_up.weight",   &D::residual,      &D::stream_rank},
  {T::MtpInput,                P::StreamMtp,    "nextn.eh_proj.weight",          "",                                                        &D::width,         &D::inputs},
  {T::MtpTokenInput,           P::StreamMtp,    "",                              "mtp.fc_embedding.weight",                                 &D::width,         &D::width},
  {T::MtpHiddenInput,          P::StreamMtp,    "",                              "mtp.fc_hidden.weight",                                    &D::width,         &D::width},
  {T::IndexQuery,              P::Indexer,      "indexer.q_proj.weight",         "self_attn.indexer.index_qk_proj.weight",                  &D::index_queries, &D::width},
  {T::IndexKey,                P::Indexer,      "indexer.k_proj.weight",         "self_attn.indexer.index_qk_proj.weight",                  &D::index_head,    &D::width},
  {T::IndexQueryNorm,          P::Indexer,      "indexer.q_norm.weight",         "self_attn.indexer.q_layernorm.weight",                    &D::one,           &D::index_head, Norm},
  {T::IndexKeyNorm,            P::Indexer,      "indexer.k_norm.weight",         "self_attn.indexer.k_layernorm.weight",                    &D::one,           &D::index_head, Norm},
  {T::NgramKey,                P::Ngram,        "ple_key.weight",                "ple.key_proj.weight",                                     &D::residual,      &D::ngram_values},
  {T::NgramValue,              P::Ngram,        "ple_value.weight",              "ple.value_proj.weight",                                   &D::width,         &D::ngram_values},
  {T::NgramKeyNorm,            P::Ngram,        "ple_norm_key.weight",           "ple.norm_key.weight",                                     &D::one,           &D::residual, Norm},
  {T::NgramQueryNorm,          P::Ngram,        "ple_norm_query.weight",         "ple.norm_query.weight",                                   &D::one,           &D::residual, Norm},
  {T::NgramConvNorm,           P::Ngram,        "ple_norm_conv.weight",          "ple.norm_conv.weight",                                    &D::one,           &D::residual, Norm},
  {T::NgramConvolution,        P::Ngram,        "ple_conv1d.weight",             "ple.conv1d.weight",                                       &D::residual,      &D::ngram_kernel},
  {T::ContextInput,            P::Context,      "fc.weight",                     "fc.weight",                                               &D::width,         &D::inputs},
  {T::ContextNorm,             P::Context,      "enc.output_norm.weight",        "hidden_norm.weight",                                      &D::one,           &D::width, Norm},
  {T::Predecessors,            P::Selector,     "selector_predecessor.weight",   "candidate_selector.predecessor_codebook",                 &D::vocabulary,    &D::rank},
  {T::Successors,              P::Selector,     "selector_successor.weight",     "candidate_selector.successor_codebook",                   &D::vocabulary,    &D::rank},
  {T::Factors,                 P::Selector,     "selector_hidden.weight",        "candidate_selector.hidden_projection.weight",             &D::rank,          &D::width},
  {T::Predecessors,            P::Markov,       "markov_w1.weight",              "markov_head.markov_w1.weight",                            &D::vocabulary,    &D::rank},
  {T::Successors,              P::Markov,       "markov_w2.weight",              "markov_head.markov_w2.weight",                            &D::head_rows,     &D::rank},
  {T::Confidence,              P::Confidence,   "conf_proj.weight",              "confidence_head.proj.weight",                             &D::one,           &D::confidence_inputs},
  {T::ConfidenceBias,          P::Confidence,   "conf_proj.bias",                "confidence_head.proj.bias",                               &D::one,           &D::one},
  {T::MixerConvBase,           P::BlockConv,    "attn_conv_base",                "attention_conv.base_kernel",                              &D::kernel,        &D::width, Plain, &D::two},
  {T::MixerConvDeltas,         P::BlockConv,    "attn_conv_proj.weight",         "attention_conv.kernel_projection.weight",                 &D::conv_deltas,   &D::width},
  {T::FeedForwardConvBase,     P::BlockConv,    "ffn_conv_base",                 "mlp_conv.base_kernel",                                    &D::kernel,        &D::width, Plain, &D::two},
  {T::FeedForwardConvDeltas,   P::BlockConv,    "ffn_conv_proj.weight",          "mlp_conv.kernel_projection.weight",                       &D::conv_deltas,   &D::width},
});
// clang-format on

}  // namespace

std::span<const TensorEntry> tensor_entries() { return kEntries; }

const std::vector<MergedTensor>& merged_tensors() {
  static const std::vector<MergedTensor> kMerges = {
      {"attn_qkv.weight", {T::Query, T::Key, T::Value}},
      {"attn_qkv_gate.weight", {T::DeltaQkv, T::DeltaZ}},
      {"ssm_beta_alpha.weight", {T::DeltaB, T::DeltaA}},
      {"ffn_gate_up_exps.weight", {T::ExpertGate, T::ExpertUp}},
      {"mlp.experts.gate_up_proj", {T::ExpertGate, T::ExpertUp}},
      {"mlp.experts.gate_up_proj.weight", {T::ExpertGate, T::ExpertUp}},
      {"hc_attn_down_inject.weight", {T::MixerStreamDown, T::MixerStreamInject}},
      {"hc_ffn_down_inject.weight", {T::FeedForwardStreamDown, T::FeedForwardStreamInject}},
      {"self_attn.indexer.index_qk_proj.weight", {T::IndexQuery, T::IndexKey}},
      {"linear_attn.in_proj_qkvz.weight", {T::DeltaQkv, T::DeltaZ}, true},
      {"linear_attn.in_proj_ba.weight", {T::DeltaB, T::DeltaA}, true},
      {"ssm_in.weight", {T::DeltaQkv, T::DeltaZ}, true},
      {"ssm_ba.weight", {T::DeltaB, T::DeltaA}, true}};
  return kMerges;
}

}  // namespace outrider
