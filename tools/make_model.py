#!/usr/bin/env python3
"""Write the benchmark model: a Qwen3.5-family GGUF with real shapes and types and made-up weights.

Every layer is random, so it costs what the real layer costs. Embedding and head form a bigram
chain: each token has four likely successors, and the layers decide among them. The MTP block
knows the chain but not the layers, so its drafts are really accepted or really rejected, in any
engine, with a meaningful confidence. A prompt whose last token id is even continues predictably,
like code; an odd one continues like prose. End-of-turn is never produced. Needs numpy only.
"""

import argparse
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors_file import bf16

SHAPE_FIELDS = ("d", "layers", "heads", "kv", "kh", "vh", "experts", "top", "ff", "vocab")
SHAPES = {
    "35b-a3b": (2048, 40, 16, 2, 16, 32, 256, 8, 512, 248320),
    "27b": (5120, 64, 24, 4, 16, 48, 0, 0, 17408, 248320),
    "0.8b": (1024, 24, 8, 2, 16, 16, 0, 0, 3584, 248320),
    "2b": (2048, 24, 8, 2, 16, 16, 0, 0, 6144, 248320),
    "4b": (2560, 32, 16, 4, 16, 32, 0, 0, 9216, 248320),
    "9b": (4096, 32, 16, 4, 16, 32, 0, 0, 12288, 248320),
    "122b-a10b": (3072, 48, 32, 2, 16, 64, 256, 8, 1024, 248320),
    "397b-a17b": (4096, 60, 32, 2, 16, 64, 512, 10, 1024, 248320),
    "small-moe": (2048, 8, 16, 2, 16, 32, 64, 8, 512, 32768),
    "tiny-moe": (512, 4, 8, 2, 2, 4, 16, 4, 256, 2048),
    "tiny-dense": (512, 4, 8, 2, 2, 4, 0, 0, 512, 2048),
}
# name: (ggml type id, weights per block, bytes per block)
TYPES = {
    "F32": (0, 1, 4),
    "BF16": (30, 1, 2),
    "Q8_0": (8, 32, 34),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "IQ3_XXS": (18, 256, 98),
    "IQ4_NL": (20, 32, 18),
    "Q2_0": (42, 64, 18),
}
# These begin with their one scale. With that at 1, random bytes give weights of this size.
SCALE_FIRST = {"IQ3_XXS": 142.1, "IQ4_NL": 67.5, "Q2_0": 1.5**0.5}
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
VISION = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]  # the last tokens, which are never drawn
FIRST_CONTROL = 258  # after 256 bytes and two merges
FIRST_WORD = 268  # successors are drawn from here up to LAST_WORD
LAST_WORD = 98304
MEAN_GAP = (2.7, 0.6)  # logit gap between successors, for even and odd tokens
POOL_BLOCKS = 1_000_003  # prime, so tiling never repeats a row or an expert
TEMPLATE = Path(__file__).resolve().parent.parent / "tests/data/templates/chat_template.qwen3.6.jinja"

Shape = dict[str, int]
Value = str | int | float | list[str] | list[int] | bytes  # bytes are a type and a value, encoded


def half(x: float | np.floating) -> np.ndarray:
    return np.frombuffer(np.float16(x).tobytes(), np.uint8)


def random_blocks(rng: np.random.Generator, kind: str, count: int, std: float) -> np.ndarray:
    """Zero-mean blocks of the given standard deviation."""
    b = rng.integers(0, 256, (count, TYPES[kind][2]), dtype=np.uint8)
    if kind == "Q8_0":
        b[:, :2] = half(std / 74)
        b[:, 2:][b[:, 2:] == 128] = 0
    elif kind in SCALE_FIRST:
        b[:, 1] = b[:, 1] & 128 | half(std / SCALE_FIRST[kind])[1]  # a random sign
        b[:, 0] = half(std / SCALE_FIRST[kind])[0]
    elif kind == "Q6_K":
        b[:, 192:208] = rng.choice(np.array([4, 252], np.uint8), (count, 16))
        b[:, 208:] = half(std / 74)
    else:
        levels = 16 if kind == "Q4_K" else 32
        d = np.float16(std / (levels / 12**0.5) / 4)
        b[:, 0:2], b[:, 2:4] = half(d), half(float(d) * (levels - 1) / 2)
        b[:, 4:12], b[:, 12:16] = 4, 0x44  # every sub-scale and sub-minimum is 4
    return b


def unit_values(kind: str, b: np.ndarray) -> np.ndarray:
    """The weights of random_blocks' Q8_0 or Q6_K output, scaled to unit variance."""
    if kind == "Q8_0":
        return b[:, 2:].view(np.int8).astype(np.float32) / 74
    low, high = b[:, :128].reshape(-1, 2, 64), b[:, 128:192].reshape(-1, 2, 32)
    q = np.concatenate([low & 15, low >> 4], 2) | np.concatenate([(high >> k & 3) << 4 for k in (0, 2, 4, 6)], 2)
    return (q.reshape(-1, 16, 16).astype(np.float32) - 32) * b[:, 192:208, None].view(np.int8) / 74


def q8_0(x: np.ndarray) -> np.ndarray:
    x = x.reshape(-1, 32)
    d = (np.abs(x).max(1, keepdims=True) / 127).astype(np.float16)
    q = np.rint(x / np.maximum(d.astype(np.float32), 1e-9)).clip(-127, 127).astype(np.int8)
    return np.concatenate([d.view(np.uint8), q.view(np.uint8)], 1)


def q4_k(x: np.ndarray) -> np.ndarray:
    """Each block spreads its 16 levels evenly from its least value to its greatest."""
    x = x.reshape(-1, 256)
    low = np.minimum(x.min(1, keepdims=True), 0)
    scale = np.maximum(x.max(1, keepdims=True) - low, 1e-6) / 15
    q = np.rint((x - low) / scale).astype(np.uint8).reshape(-1, 4, 2, 32)
    b = np.empty((len(x), TYPES["Q4_K"][2]), np.uint8)
    b[:, :4] = (np.concatenate([scale, -low], 1) / 4).astype(np.float16).view(np.uint8)
    b[:, 4:12], b[:, 12:16] = 4, 0x44  # every sub-scale and sub-minimum is 4
    b[:, 16:] = (q[:, :, 0] | q[:, :, 1] << 4).reshape(-1, 128)
    return b


def chain_embedding(rng: np.random.Generator, s: Shape, head_rows: np.ndarray) -> Iterator[np.ndarray]:
    """The embedding, some rows at a time. Each row is a blend of four of `head_rows`, which have unit variance."""
    d, vocab = s["d"], s["vocab"]
    # The embedding is as large as everything that the layers add to it.
    size = (s["layers"] * (0.27 + (0.14 if s["experts"] else 0.36))) ** 0.5
    for start in range(0, vocab, 2048):
        parity = np.arange(start, min(start + 2048, vocab))[:, None] % 2
        successors = 2 * rng.integers(FIRST_WORD // 2, len(head_rows) // 2, (len(parity), 4)) + parity
        gaps = rng.exponential(1, successors.shape) * np.take(MEAN_GAP, parity)
        weights = np.maximum(0.5 - (gaps.cumsum(1) - gaps[:, :1]) / d**0.5, 0)
        weights *= size / np.linalg.norm(weights, axis=1, keepdims=True)
        yield np.einsum("tk,tkd->td", weights.astype(np.float32), head_rows[successors])


def mtp_input(d: int) -> np.ndarray:
    """The MTP input projection that passes on the token's embedding alone, far larger than what the block adds."""
    return 16 * np.eye(d, 2 * d, dtype=np.float32)


def bigram_tensors(rng: np.random.Generator, s: Shape, embedding_kind: str, head_kind: str) -> dict[str, np.ndarray]:
    """Head, embedding and MTP input projection, which together make the chain."""
    d, vocab = s["d"], s["vocab"]
    words = min(vocab, LAST_WORD)
    per_row = d // TYPES[head_kind][1]
    head = random_blocks(rng, head_kind, vocab * per_row, d**-0.5)
    rows = unit_values(head_kind, head[: words * per_row]).reshape(words, d)
    embedding = list(map({"Q8_0": q8_0, "Q4_K": q4_k}[embedding_kind], chain_embedding(rng, s, rows)))
    head[: FIRST_WORD * per_row] = 0  # bytes and markers score zero, far below any successor
    return {
        "output.weight": head,
        "token_embd.weight": np.concatenate(embedding),
        f"blk.{s['layers']}.nextn.eh_proj.weight": q8_0(mtp_input(d)),
    }


def tensors(s: Shape, unsloth: bool = False) -> Iterator[tuple[str, tuple[int, ...], str, float | None]]:
    """(name, dims fastest first, type, constant or None), typed like UD-Q4_K_XL (MoE) or Q4_K_M (dense)."""
    d, n, moe = s["d"], s["layers"], s["experts"] > 0
    dense = "Q8_0" if moe else "Q4_K"
    yield "token_embd.weight", (d, s["vocab"]), dense if unsloth else "Q8_0", None
    yield "output_norm.weight", (d,), "F32", 2.5
    yield "output.weight", (d, s["vocab"]), "Q8_0" if moe else "Q6_K", None
    for i in range(n + 1):
        p, mtp = f"blk.{i}.", i == n
        wide = "Q6_K" if not moe and (i < n // 8 or i >= 7 * n // 8 or (i - n // 8) % 3 == 2) else dense
        yield p + "attn_norm.weight", (d,), "F32", 1.0
        yield p + "post_attention_norm.weight", (d,), "F32", 1.0
        if mtp or i % 4 == 3:
            yield p + "attn_q.weight", (d, s["heads"] * 512), dense, None
            yield p + "attn_k.weight", (d, s["kv"] * 256), dense, None
            yield p + "attn_v.weight", (d, s["kv"] * 256), wide, None
            yield p + "attn_output.weight", (s["heads"] * 256, d), dense, None
            yield p + "attn_q_norm.weight", (256,), "F32", 1.0
            yield p + "attn_k_norm.weight", (256,), "F32", 1.0
        else:
            conv = (2 * s["kh"] + s["vh"]) * 128
            yield p + "attn_qkv.weight", (d, conv), wide, None
            yield p + "attn_gate.weight", (d, s["vh"] * 128), dense, None
            yield p + "ssm_conv1d.weight", (4, conv), "F32", None
            yield p + "ssm_dt.bias", (s["vh"],), "F32", -2.0
            yield p + "ssm_a", (s["vh"],), "F32", -1.0
            yield p + "ssm_beta.weight", (d, s["vh"]), "F32", None
            yield p + "ssm_alpha.weight", (d, s["vh"]), "F32", None
            yield p + "ssm_norm.weight", (128,), "F32", 1.0
            yield p + "ssm_out.weight", (s["vh"] * 128, d), dense if moe else "Q5_K", None
        if moe:
            e, ff, up = s["experts"], s["ff"], "Q5_K" if i == n - 1 else "Q4_K"
            router = "BF16" if unsloth and mtp else "F32"
            yield p + "ffn_gate_inp.weight", (d, e), router, None
            yield p + "ffn_gate_exps.weight", (d, ff, e), up, None
            yield p + "ffn_up_exps.weight", (d, ff, e), up, None
            yield p + "ffn_down_exps.weight", (ff, d, e), "Q6_K" if n - i in (1, 2, 6) else "Q5_K", None
            yield p + "ffn_gate_inp_shexp.weight", (d,), router, None
            yield p + "ffn_gate_shexp.weight", (d, ff), dense, None
            yield p + "ffn_up_shexp.weight", (d, ff), dense, None
            yield p + "ffn_down_shexp.weight", (ff, d), dense, None
        else:
            yield p + "ffn_gate.weight", (d, s["ff"]), dense, None
            yield p + "ffn_up.weight", (d, s["ff"]), dense, None
            yield p + "ffn_down.weight", (s["ff"], d), wide, None
        if mtp:
            yield p + "nextn.eh_proj.weight", (2 * d, d), "Q8_0", None
            yield p + "nextn.enorm.weight", (d,), "F32", 1.0
            yield p + "nextn.hnorm.weight", (d,), "F32", 1.0
            yield p + "nextn.shared_head_norm.weight", (d,), "F32", 1.0


def vocabulary(size: int) -> tuple[list[str], list[int]]:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    rest = iter(range(256, 512))
    tokens = [chr(b if b in printable else next(rest)) for b in range(256)] + ["th", "the"] + CONTROL + ADDED
    kinds = [1] * FIRST_CONTROL + [3] * len(CONTROL) + [4] * len(ADDED)
    words = [f"\u0120w{i}" for i in range(len(tokens), size)]
    vision = VISION if size >= LAST_WORD + len(VISION) else []
    del words[len(words) - len(vision) :]
    return tokens + words + vision, kinds + [1] * len(words) + [3] * len(vision)


def string(x: str) -> bytes:
    raw = x.encode()
    return struct.pack("<Q", len(raw)) + raw


def value(v: Value) -> bytes:
    if isinstance(v, bytes):
        return v
    if isinstance(v, str):
        return struct.pack("<I", 8) + string(v)
    if isinstance(v, float):
        return struct.pack("<If", 6, v)
    if isinstance(v, int):
        return struct.pack("<II", 4, v)
    if isinstance(v[0], str):
        return struct.pack("<IIQ", 9, 8, len(v)) + b"".join(string(str(item)) for item in v)
    return struct.pack(f"<IIQ{len(v)}i", 9, 5, len(v), *v)


def metadata(name: str, s: Shape) -> dict[str, Value]:
    arch = "qwen35moe" if s["experts"] else "qwen35"
    own: dict[str, Value] = {
        "block_count": s["layers"] + 1,
        "nextn_predict_layers": 1,
        "context_length": 262144,
        "embedding_length": s["d"],
        "attention.head_count": s["heads"],
        "attention.head_count_kv": s["kv"],
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": s["kh"],
        "ssm.time_step_rank": s["vh"],
        "ssm.inner_size": s["vh"] * 128,
        "full_attention_interval": 4,
    }
    if s["experts"]:
        own |= {
            "expert_count": s["experts"],
            "expert_used_count": s["top"],
            "expert_feed_forward_length": s["ff"],
            "expert_shared_feed_forward_length": s["ff"],
        }
    else:
        own["feed_forward_length"] = s["ff"]
    tokens, kinds = vocabulary(s["vocab"])
    return {
        "general.architecture": arch,
        "general.name": f"bigram-{name}",
        **{f"{arch}.{k}": v for k, v in own.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["t h", "th e"],
        "tokenizer.ggml.bos_token_id": FIRST_CONTROL,
        "tokenizer.ggml.padding_token_id": FIRST_CONTROL,
        "tokenizer.ggml.eos_token_id": FIRST_CONTROL + 2,
        "tokenizer.chat_template": TEMPLATE.read_text(encoding="utf-8"),
    }


def write(name: str, path: Path, seed: int, unsloth: bool = False) -> None:
    s, rng = dict(zip(SHAPE_FIELDS, SHAPES[name], strict=True)), np.random.default_rng(seed)
    meta, table = metadata(name, s), list(tensors(s, unsloth))
    sizes = [int(np.prod(dims)) // TYPES[kind][1] * TYPES[kind][2] for _, dims, kind, _ in table]
    chain = bigram_tensors(rng, s, table[0][2], table[2][2])
    pools: dict[tuple[str, float], np.ndarray] = {}
    with path.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(table), len(meta)))
        for key, v in meta.items():
            out.write(string(key) + value(v))
        offset = 0
        for (tensor, dims, kind, _), size in zip(table, sizes, strict=True):
            out.write(string(tensor) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, TYPES[kind][0], offset))
            offset += size + -size % 32
        for (tensor, dims, kind, constant), size in zip(table, sizes, strict=True):
            out.write(bytes(-out.tell() % 32))
            std = dims[0] ** -0.5
            if tensor in chain:
                out.write(chain.pop(tensor).data)
            elif kind == "F32":
                data = np.full(size // 4, constant) if constant is not None else rng.normal(0, std, size // 4)
                out.write(data.astype("<f4").tobytes())
            elif kind == "BF16":
                out.write(bf16(rng.normal(0, std, size // 2)).data)
            elif size < 1 << 22:
                out.write(random_blocks(rng, kind, size // TYPES[kind][2], std).data)
            else:
                if (kind, std) not in pools:
                    pools[kind, std] = random_blocks(rng, kind, POOL_BLOCKS, std).reshape(-1)
                pool, at = pools[kind, std], int(rng.integers(POOL_BLOCKS)) * TYPES[kind][2]
                while size:
                    piece = pool[at : at + size]
                    out.write(piece.data)
                    size, at = size - len(piece), 0
        out.write(bytes(-out.tell() % 32))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--unsloth",
        action="store_true",
        help="give every tensor its type in unsloth's files: a dense model's embedding is Q4_K, MTP's routers BF16",
    )
    args = parser.parse_args()
    write(args.shape, args.output, args.seed, args.unsloth)
