"""Trains the pocket model's small relative, a `qwen4_exp` with an MTP layer, on the same text with the same tokenizer.

It writes config.json and model.safetensors. The streams and the n-gram layer are transformers' own modules (5.17).
"""

import argparse
import copy
import json
import time
from pathlib import Path
from typing import Any

import corpus
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from train import CONTROL, DeltaNet, Experts, Norm, fit, imitate, linear, pack, published_tensors, score
from transformers.models.qwen4_exp.configuration_qwen4_exp import Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedResidual, Qwen4ExpTextPLELayer

HERE = Path(__file__).parent
HIDDEN, STREAMS, VOCAB, CONTEXT = 128, 4, 4096, 512
LAYERS = ["linear_attention", "linear_attention", "full_attention"]
EXPERTS, WIDTH, HEADS, HEAD = 4, 64, 2, 128
INDEX_HEADS, INDEX_HEAD, BLOCK, BUDGET = 2, 64, 4, 48
DENSE_STEPS = 300  # in which the indexer only learns, and chooses nothing


def text_config(end: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return {
        "model_type": "qwen4_exp_text",
        "max_position_embeddings": 32768,
        "mtp_num_hidden_layers": 1,
        "output_gate_type": "sigmoid",
        "hidden_size": HIDDEN,
        "vocab_size": VOCAB,
        "tie_word_embeddings": True,
        "bos_token_id": end,
        "eos_token_id": end,
        "num_hidden_layers": len(LAYERS),
        "layer_types": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD,
        "rope_parameters": rope | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
        "hc_count": STREAMS,
        "hc_lowrank": 32,
        "indexer_n_heads": INDEX_HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": INDEX_HEAD,
        "indexer_compress_ratio": BLOCK,
        "indexer_budget": BUDGET,
        "ple_layer_ids": [2],
        "heads_per_ngram": 2,
        "ple_embed_dim": 64,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 1,
    }


def rotate(x: Tensor, stride: int = 1) -> Tensor:
    """`x` is [batch, heads, rows, size], and its rows are `stride` positions apart."""
    pairs = HEAD // 8
    positions = torch.arange(x.shape[2], device=x.device)[:, None] * stride
    angle = positions * 1e7 ** (-torch.arange(pairs, device=x.device) / pairs)
    cos, sin = angle.cos(), angle.sin()
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.index_qk_proj = linear(HIDDEN, (INDEX_HEADS + 1) * INDEX_HEAD)
        self.q_layernorm, self.k_layernorm = Norm(INDEX_HEAD), Norm(INDEX_HEAD)

    def forward(self, x: Tensor) -> Tensor:
        """Each token's score for each block."""
        q, k = self.index_qk_proj(x).unflatten(-1, (-1, INDEX_HEAD)).transpose(1, 2).split([INDEX_HEADS, 1], 1)
        k = rotate(self.k_layernorm(k.unflatten(2, (-1, BLOCK)).float().mean(3)), BLOCK)
        return (rotate(self.q_layernorm(q)) @ k.mT).float().relu().sum(1) * INDEX_HEAD**-0.5


class SparseAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.o_proj = linear(HIDDEN, 2 * HEADS * HEAD), linear(HEADS * HEAD, HIDDEN)
        self.k_proj, self.v_proj = linear(HIDDEN, HEAD), linear(HIDDEN, HEAD)
        self.q_norm, self.k_norm, self.indexer = Norm(HEAD), Norm(HEAD), Indexer()

    def forward(self, x: Tensor, is_sparse: bool) -> tuple[Tensor, Tensor]:
        """Also gives the indexer's loss: it learns on which blocks dense attention would put its weight."""
        q, gate = self.q_proj(x).unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(2, -1)
        logits = rotate(self.q_norm(q) * HEAD**-0.5) @ rotate(self.k_norm(self.k_proj(x)[:, None])).mT
        at = torch.arange(x.shape[1], device=x.device)
        logits = logits.masked_fill(at > at[:, None], -torch.inf)
        is_full = at[::BLOCK] + BLOCK - 1 <= at[:, None]
        scores = self.indexer(x.detach()).masked_fill(~is_full, -1e4)
        weight = logits.detach().softmax(-1).mean(1).unflatten(-1, (-1, BLOCK)).sum(-1) * is_full
        loss = -(weight * scores.log_softmax(-1)).sum(-1).mean()
        if is_sparse:
            best = scores.sort(descending=True, stable=True).indices[..., : BUDGET // BLOCK]
            is_left_out = torch.ones_like(scores, dtype=torch.bool).scatter(-1, best, False) & is_full
            logits = logits.masked_fill(is_left_out.repeat_interleave(BLOCK, -1)[:, None], -torch.inf)
        mixed = logits.softmax(-1) @ self.v_proj(x)[:, None]
        return self.o_proj((mixed * gate.sigmoid()).transpose(1, 2).flatten(2)), loss


def injected(streams: Tensor, update: Tensor, shares: Tensor) -> Tensor:
    return streams + (update[..., None, :] * shares[..., None]).flatten(-2)


class Layer(nn.Module):
    def __init__(self, config: Qwen4ExpTextConfig, attends: bool) -> None:
        super().__init__()
        self.self_attn = SparseAttention() if attends else None
        self.linear_attn = None if attends else DeltaNet(HIDDEN, 1, 2, torch.sigmoid)
        self.mlp = Experts(HIDDEN, EXPERTS, WIDTH)
        self.attn_hyper_connection = Qwen4ExpTextGatedResidual(config)
        self.mlp_hyper_connection = Qwen4ExpTextGatedResidual(config)

    def forward(self, streams: Tensor, is_sparse: bool) -> tuple[Tensor, Tensor]:
        x, _, shares = self.attn_hyper_connection(streams)
        update, loss = (self.linear_attn(x), 0) if self.linear_attn else self.get_submodule("self_attn")(x, is_sparse)
        x, streams, shares = self.mlp_hyper_connection(injected(streams, update, shares))
        update, imbalance = self.mlp(x)
        return injected(streams, update, shares), 0.1 * loss + 0.002 * imbalance


class Mtp(nn.Module):
    def __init__(self, config: Qwen4ExpTextConfig) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = Norm(HIDDEN), Norm(STREAMS * HIDDEN)
        self.fc_embedding, self.fc_hidden = linear(HIDDEN, HIDDEN), linear(HIDDEN, HIDDEN)
        self.layers = nn.ModuleList([Layer(config, attends=True)])
        self.hyper_connection_mixer = Qwen4ExpTextGatedResidual(config, use_combine=False)

    def forward(self, embedded: Tensor, streams: Tensor, is_sparse: bool) -> tuple[Tensor, Tensor]:
        hidden = self.fc_hidden(self.pre_fc_norm_hidden(streams).unflatten(-1, (STREAMS, HIDDEN))).float()
        token = self.fc_embedding(self.pre_fc_norm_embedding(embedded))
        return self.layers[0]((hidden + token[..., None, :]).flatten(-2), is_sparse)


class Model(nn.Module):
    def __init__(self, config: Qwen4ExpTextConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        nn.init.normal_(self.embed_tokens.weight, std=0.15)
        self.layers = nn.ModuleList(Layer(config, kind == "full_attention") for kind in LAYERS)
        self.layers[1].add_module("ple", Qwen4ExpTextPLELayer(config, 1, 0))
        nn.init.zeros_(self.get_parameter("layers.1.ple.conv1d.weight"))
        nn.init.normal_(self.get_parameter("layers.1.ple.ple_embedding.ngram_embedding.weight"), std=0.15)
        self.hyper_connection_mixer = Qwen4ExpTextGatedResidual(config, use_combine=False)
        self.mtp, self.steps = Mtp(config), 0

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to minimise and the next-token loss alone, for rows of CONTEXT + 2 tokens."""
        self.steps += 1
        is_sparse, embedded, loss = self.steps > DENSE_STEPS, self.embed_tokens(tokens), 0
        streams = embedded[:, :CONTEXT].repeat(1, 1, STREAMS)
        for layer in self.layers:
            if ple := getattr(layer, "ple", None):
                streams = streams + ple(streams, tokens[:, :CONTEXT], None)
            streams, more = layer(streams, is_sparse)
            loss = loss + more
        logits = F.linear(self.hyper_connection_mixer(streams), self.embed_tokens.weight)
        next_token = score(logits, tokens[:, 1 : CONTEXT + 1])
        for ahead in (1, 2):
            streams, more = self.mtp(embedded[:, ahead : CONTEXT + ahead], streams, is_sparse)
            drafts = F.linear(self.mtp.hyper_connection_mixer(streams[:, :-ahead]), self.embed_tokens.weight)
            loss = loss + more + 0.25 * imitate(drafts, logits.detach()[:, ahead:])
        return loss + next_token, next_token


def save(model: Model, text: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = published_tensors(model, EXPERTS)
    tensors = {name.replace("ngram_embedding.", "ngram_embedding.shard_0."): value for name, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp"}
    config_text = json.dumps(config | {"tie_word_embeddings": True, "text_config": text}, indent=2)
    (folder / "config.json").write_text(config_text + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=140, help="for reading the text and training together")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--files", type=int, default=900, help="read only this many source files")
    args = parser.parse_args()
    began = time.time()
    tokenizer = Tokenizer.from_file(str(HERE / "folder/tokenizer.json"))
    rows = pack(tokenizer, corpus.documents(args.files), CONTEXT)
    print(f"{rows.numel() / 1e6:.1f}M tokens, {time.time() - began:.0f} s", flush=True)
    text = text_config(tokenizer.get_vocab()[CONTROL[0]])
    torch.manual_seed(0)
    model = Model(Qwen4ExpTextConfig.from_dict(copy.deepcopy(text)))
    if torch.cuda.is_available():
        model, rows = model.cuda(), rows.cuda()
    fit(model, rows, args.batch, max(args.seconds - (time.time() - began), 1), narrowest=HIDDEN)
    save(model, text, args.folder)
    print(f"done in {time.time() - began:.0f} s")


if __name__ == "__main__":
    main()
