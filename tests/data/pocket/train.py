"""Trains the pocket model, a small Qwen3.5-MoE with an MTP layer, and writes it as a Hugging Face folder."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import corpus
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import save_torch_state_dict
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn

HIDDEN, LAYERS, VOCAB, CONTEXT, CHUNK = 256, 8, 4096, 2048, 128
EXPERTS, ACTIVE, WIDTH = 8, 2, 256
Q_HEADS, KEY_HEADS, VALUE_HEADS = 2, 2, 4
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):
    def __init__(self, size: int, offset: float = 1.0) -> None:
        super().__init__()
        self.offset, self.weight = offset, nn.Parameter(torch.full((size,), 1.0 - offset))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (self.offset + self.weight)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.o_proj = linear(HIDDEN, Q_HEADS * 512), linear(Q_HEADS * 256, HIDDEN)
        self.k_proj, self.v_proj = linear(HIDDEN, 256), linear(HIDDEN, 256)
        self.q_norm, self.k_norm = Norm(256), Norm(256)

    @staticmethod
    def rotate(x: Tensor) -> Tensor:
        angle = torch.arange(x.shape[1], device=x.device)[:, None, None] * 1e7 ** (
            -torch.arange(32, device=x.device) / 32
        )
        a, b, rest = x.split([32, 32, 192], -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin(), rest], -1)

    def forward(self, x: Tensor) -> Tensor:
        q, gate = self.q_proj(x).unflatten(-1, (Q_HEADS, 512)).chunk(2, -1)
        v = self.v_proj(x)[:, :, None]
        q, k = self.rotate(self.q_norm(q)), self.rotate(self.k_norm(self.k_proj(x)[:, :, None]))
        q, k, v = (t.to(v.dtype).transpose(1, 2) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        return self.o_proj((mixed * gate.sigmoid()).flatten(2))


class DeltaNet(nn.Module):
    def __init__(self, hidden: int, key_heads: int, value_heads: int, gate: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.key_heads, self.value_heads, self.gate = key_heads, value_heads, gate
        channels = (2 * key_heads + value_heads) * 128
        self.in_proj_qkv, self.in_proj_z = linear(hidden, channels), linear(hidden, value_heads * 128)
        self.in_proj_a, self.in_proj_b = linear(hidden, value_heads), linear(hidden, value_heads)
        self.conv1d = nn.Conv1d(channels, channels, 4, groups=channels, bias=False)
        self.A_log = nn.Parameter(torch.empty(value_heads).uniform_(1, 8).log())
        self.dt_bias = nn.Parameter(torch.linspace(-7, -2, value_heads)[torch.randperm(value_heads)])
        self.norm, self.out_proj = Norm(128, offset=0.0), linear(value_heads * 128, hidden)

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        padded = F.pad(self.in_proj_qkv(x), (0, 0, 3, 0))
        y = F.silu(sum(padded[:, i : i + length] * self.conv1d.weight[:, 0, i] for i in range(4)))
        q, k, v = y.unflatten(-1, (-1, 128)).split([self.key_heads, self.key_heads, self.value_heads], 2)
        q, k = (
            (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(
                self.value_heads // self.key_heads, 2
            )
            for t in (q, k)
        )
        g = -self.A_log.exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        beta = self.in_proj_b(x).float().sigmoid()
        q, k, v, g, beta = (
            t.transpose(1, 2).unflatten(2, (-1, CHUNK)) for t in (q * 128**-0.5, k, v, g, beta[..., None])
        )
        total = g.cumsum(-1)[..., None]
        decay = (total - total.mT).tril().exp().tril()
        system = (((beta * k) @ k.mT).float() * decay).tril(-1)
        identity = torch.eye(CHUNK, device=x.device).expand_as(system)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        fresh, recalled = inverse @ (beta * v), inverse @ (beta * k * total.exp())
        last = total[..., -1:, :]
        state, states, updates = torch.zeros_like(k[:, :, 0, :1]).mT @ torch.zeros_like(v[:, :, 0, :1]), [], []
        for f, r, kept, fade in zip(
            *(t.unbind(2) for t in (fresh, recalled, k * (last - total).exp(), last.exp())), strict=True
        ):
            states.append(state.float())
            updates.append(f - r @ state)
            state = state * fade + kept.mT @ updates[-1]
        out = (q * total.exp()) @ torch.stack(states, 2) + ((q @ k.mT) * decay) @ torch.stack(updates, 2)
        gate = self.gate(self.in_proj_z(x)).unflatten(-1, (self.value_heads, 128))
        return self.out_proj((self.norm(out.flatten(2, 3).transpose(1, 2)) * gate).flatten(2))


class Experts(nn.Module):
    """Computes every expert and masks: at this size that is faster than gathering."""

    def __init__(self, hidden: int, experts: int, width: int) -> None:
        super().__init__()
        self.experts = experts
        self.gate, self.shared_expert_gate = linear(hidden, experts), linear(hidden, 1)
        self.gate_up, self.down = linear(hidden, (experts + 1) * 2 * width), linear((experts + 1) * width, hidden)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = (x[..., None, :] * self.gate.weight).sum(-1)
        chosen = (scores[..., None, :] > scores[..., None]).sum(-1) < ACTIVE
        shares = torch.cat(
            [scores.masked_fill(~chosen, -torch.inf).softmax(-1), self.shared_expert_gate(x).sigmoid()], -1
        )
        gate, up = self.gate_up(x).unflatten(-1, (self.experts + 1, 2, -1)).unbind(-2)
        imbalance = self.experts / ACTIVE * (chosen.float().mean((0, 1)) * scores.softmax(-1).mean((0, 1))).sum()
        return self.down((F.silu(gate) * up * shares[..., None]).flatten(2)), imbalance


class Layer(nn.Module):
    def __init__(self, attention: bool) -> None:
        super().__init__()
        self.mixer = "self_attn" if attention else "linear_attn"
        self.add_module(self.mixer, Attention() if attention else DeltaNet(HIDDEN, KEY_HEADS, VALUE_HEADS, F.silu))
        self.input_layernorm, self.post_attention_layernorm, self.mlp = (
            Norm(HIDDEN),
            Norm(HIDDEN),
            Experts(HIDDEN, EXPERTS, WIDTH),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x + getattr(self, self.mixer)(self.input_layernorm(x))
        update, imbalance = self.mlp(self.post_attention_layernorm(x))
        return x + update, imbalance


class Mtp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = Norm(HIDDEN), Norm(HIDDEN), Norm(HIDDEN)
        self.fc, self.layers = linear(2 * HIDDEN, HIDDEN), nn.ModuleList([Layer(attention=True)])

    def forward(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1)
        x, imbalance = self.layers[0](self.fc(joined).float())
        return self.norm(x), imbalance


def score(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def imitate(draft: Tensor, target: Tensor) -> Tensor:
    return -(target.float().softmax(-1) * draft.float().log_softmax(-1)).sum(-1).mean()


class Pocket(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.lm_head = nn.Embedding(VOCAB, HIDDEN), linear(HIDDEN, VOCAB)
        self.layers = nn.ModuleList(Layer(attention=i % 4 == 3) for i in range(LAYERS))
        self.norm, self.mtp = Norm(HIDDEN), Mtp()
        self.score, self.imitate = score, imitate

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to minimise and the next-token loss alone, for rows of CONTEXT + 2 tokens."""
        x, imbalance = self.embed_tokens(tokens[:, :CONTEXT]), 0
        for layer in self.layers:
            x, more = layer(x)
            imbalance = imbalance + more
        hidden = self.norm(x)
        logits = self.lm_head(hidden)
        loss = next_token = self.score(logits, tokens[:, 1 : CONTEXT + 1])
        for ahead in (1, 2):
            hidden, more = self.mtp(self.embed_tokens(tokens[:, ahead : CONTEXT + ahead]), hidden)
            loss = loss + 0.2 * self.imitate(self.lm_head(hidden)[:, :-ahead], logits.detach()[:, ahead:])
            imbalance = imbalance + more
        return loss + 0.002 * imbalance, next_token


def published_tensors(model: nn.Module, experts: int) -> dict[str, Tensor]:
    tensors = {}
    for name, value in model.state_dict().items():
        name = name if name.startswith(("mtp.", "lm_head.")) else f"model.language_model.{name}"
        mlp = name.rsplit(".", 2)[0]
        if name.endswith("gate_up.weight"):
            stacked = value.unflatten(0, (experts + 1, -1))
            tensors[f"{mlp}.experts.gate_up_proj"] = stacked[:-1]
            gate, up = stacked[-1].chunk(2)
            tensors |= {f"{mlp}.shared_expert.gate_proj.weight": gate, f"{mlp}.shared_expert.up_proj.weight": up}
        elif name.endswith(".down.weight"):
            stacked = value.unflatten(1, (experts + 1, -1)).transpose(0, 1)
            tensors |= {
                f"{mlp}.experts.down_proj": stacked[:-1],
                f"{mlp}.shared_expert.down_proj.weight": stacked[-1],
            }
        else:
            tensors[name] = value
    return {
        name: value.to("cpu", torch.bfloat16 if value.is_floating_point() else None).contiguous().clone()
        for name, value in tensors.items()
    }


def train_tokenizer(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=4064, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKUP])
    return tokenizer


def pack(tokenizer: Tokenizer, texts: list[str], context: int) -> Tensor:
    """Rows that each begin where a document begins."""
    rows, row, end = [], [], tokenizer.token_to_id(CONTROL[0])
    for at in range(0, len(texts), 20000):
        for encoded in tokenizer.encode_batch_fast(texts[at : at + 20000]):
            row += [*encoded.ids, end]
            if len(row) >= context + 2:
                rows.append(np.array(row[: context + 2], np.int16))
                row = []
    return torch.from_numpy(np.stack(rows))


def fit(model: nn.Module, rows: Tensor, batch: int, seconds: float, narrowest: int = HIDDEN) -> None:
    """Muon trains the matrices of at least `narrowest` rows and columns."""

    def is_matrix(name: str, p: Tensor) -> bool:
        return p.dim() == 2 and min(p.shape) >= narrowest and not name.startswith(("embed", "lm_head"))

    named = list(model.named_parameters())
    optimisers = [
        torch.optim.Muon([p for n, p in named if is_matrix(n, p)], weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [p for n, p in named if not is_matrix(n, p)], betas=(0.9, 0.95), weight_decay=0.0, fused=True
        ),
    ]
    step, start, progress = 0, None, 0.0
    while progress < 1:
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=rows.is_cuda):
            loss, next_token = model(rows[torch.randint(len(rows), (batch,), device=rows.device)].long())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 60, 1.0, (1 - progress) / 0.6)
            optimiser.step()
            optimiser.zero_grad()
        start = start or time.time()  # after the first step, which compiles
        step, progress = step + 1, (time.time() - start) / seconds
        if step % 200 == 1 or progress >= 1:
            print(
                f"step {step}, {step * batch * rows.shape[1] / 1e6:.0f}M tokens, loss {next_token.item():.3f}",
                flush=True,
            )


def save(model: Pocket, tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(published_tensors(model, EXPERTS), folder, max_shard_size="16MB")
    tokenizer.save(str(folder / "tokenizer.json"))
    end, turn_end = tokenizer.token_to_id(CONTROL[0]), tokenizer.token_to_id(CONTROL[2])
    config = json.loads((Path(__file__).parent.parent / "configs/Qwen3.5-35B-A3B.json").read_text())
    text = config["text_config"] | {
        "hidden_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "layer_types": config["text_config"]["layer_types"][:LAYERS],
        "num_attention_heads": Q_HEADS,
        "num_key_value_heads": 1,
        "linear_num_key_heads": KEY_HEADS,
        "linear_num_value_heads": VALUE_HEADS,
        "num_experts": EXPERTS,
        "num_experts_per_tok": ACTIVE,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
        "vocab_size": VOCAB,
        "eos_token_id": end,
    }
    files = {
        "config.json": {key: config[key] for key in ("architectures", "model_type", "tie_word_embeddings")}
        | {"text_config": text},
        "generation_config.json": {
            "eos_token_id": [turn_end, end],
            "do_sample": True,
            "temperature": 0.7,
            "top_k": 20,
            "top_p": 0.95,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": CONTROL[2],
            "pad_token": CONTROL[0],
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(corpus.TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=360)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--files", type=int, help="read only this many source files")
    args = parser.parse_args()
    began = time.time()
    texts = corpus.documents(args.files)
    tokenizer = train_tokenizer(texts[:20000])
    rows = pack(tokenizer, texts, CONTEXT)
    print(f"{len(texts)} documents, {rows.numel() / 1e6:.0f}M tokens, {time.time() - began:.0f} s", flush=True)
    torch.manual_seed(0)
    model = Pocket()
    if torch.cuda.is_available():
        model, rows = model.cuda(), rows.cuda()
        model.score, model.imitate = torch.compile(score), torch.compile(imitate, dynamic=False)
        for layer in [*model.layers, *model.mtp.layers]:
            layer.compile(dynamic=False)
    fit(model, rows, args.batch, args.seconds)
    save(model, tokenizer, args.folder)
    print(f"done in {time.time() - began:.0f} s")


if __name__ == "__main__":
    main()
