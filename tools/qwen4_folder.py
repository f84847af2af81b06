"""Writes a made-up Qwen3.8-Flash-Next as safetensors, with the tensors of nvidia/Qwen3.8-Flash-Next-FP4-Local."""

import functools
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import qwen4_tensors as q
from make_model import FIRST_CONTROL, TEMPLATE, VISION, mtp_input
from make_nvfp4 import e4m3_values, settings, tower_config
from qwen4_tensors import Model, Spec, repeated
from safetensors_file import bf16, header

POOL = 4_000_037  # a prime, so that rows do not repeat
SCALE_BASE = 108  # NVFP4's scales are this E4M3 code and the next 15
NVFP4_STD = 2.926 * float(np.sqrt(np.mean(e4m3_values(np.arange(SCALE_BASE, SCALE_BASE + 16)) ** 2)))
EXCEPTIONS = 330  # of 102,400 scales, as the size of the published files implies
Stored = tuple[str, str, tuple[int, ...], Iterable[np.ndarray]]  # name, dtype, shape, and its bytes in pieces


@functools.cache
def pool(kind: str, std: float = 0) -> np.ndarray:
    rng = np.random.default_rng(3)
    if kind == "bytes":
        return rng.integers(0, 256, 4 * POOL + 1, dtype=np.uint8)
    if kind == "scales":
        return SCALE_BASE + rng.integers(0, 16, POOL, dtype=np.uint8)
    levels = rng.standard_normal(1 << 16) * std
    if kind == "bf16":
        return bf16(levels)[rng.integers(0, 1 << 16, POOL)]
    magnitudes = e4m3_values(np.arange(127))
    codes = np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, np.abs(levels)) + 128 * (levels < 0)
    return codes.astype(np.uint8)[rng.integers(0, 1 << 16, POOL)]


@functools.cache
def compressed_scales(rows: int, groups: int, variant: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([4, variant])
    fixed = rng.integers(0, 256, (rows // 16, 16 * (1 + groups // 2)), dtype=np.uint8)
    fixed[:, :16] = SCALE_BASE
    positions = np.sort(rng.choice(rows * groups, -(-rows * groups * EXCEPTIONS // 102_400), replace=False))
    return fixed, (positions | rng.integers(SCALE_BASE - 8, SCALE_BASE, len(positions)) << 24).astype(np.uint32)


def scalar(name: str, value: float) -> Stored:
    return name, "F32", (), [np.array([value], np.float32)]


class Shard:
    """Turns matrices into the tensors that hold them."""

    def __init__(self, m: Model, seed: int) -> None:
        self.m, self.rng = m, np.random.default_rng([5, seed])

    def pooled(self, name: str, dtype: str, shape: tuple[int, ...], source: np.ndarray) -> Stored:
        return name, dtype, shape, repeated(source, functools.reduce(int.__mul__, shape), self.rng)

    def plain(self, name: str, shape: tuple[int, ...], std: float) -> Iterator[Stored]:
        yield self.pooled(f"{name}.weight", "BF16", shape, pool("bf16", std))

    def mxfp8(self, name: str, shape: tuple[int, ...], std: float) -> Iterator[Stored]:
        exponent, groups = round(np.log2(std / 64)), (shape[0], shape[1] // 32)
        yield self.pooled(f"{name}.weight", "F8_E4M3", shape, pool("e4m3", std / 2.0**exponent))
        yield f"{name}.weight_scale", "U8", groups, [np.full(groups, 127 + exponent, np.uint8)]

    def nvfp4(self, name: str, shape: tuple[int, ...], compressed: bool = False) -> Iterator[Stored]:
        rows, groups = shape[0], shape[1] // 16
        yield self.pooled(f"{name}.weight", "U8", (rows, shape[1] // 2), pool("bytes"))
        if compressed:
            fixed, exceptions = compressed_scales(rows, groups, int(self.rng.integers(7)))
            yield f"{name}.weight_scale.nvfp4_csf_fixed", "U8", fixed.shape, [fixed]
            yield f"{name}.weight_scale.nvfp4_csf_exceptions", "U32", exceptions.shape, [exceptions]
            yield scalar(f"{name}.input_scale", 1)
        else:
            yield self.pooled(f"{name}.weight_scale", "F8_E4M3", (rows, groups), pool("scales"))

    def store(self, spec: Spec) -> Iterator[Stored]:
        is_mtp = spec.name.startswith("mtp.")
        if spec.kind in ("norm", "constant"):
            name = spec.name if spec.name.endswith(("A_log", "dt_bias")) else f"{spec.name}.weight"
            yield name, "BF16", spec.shape, [bf16(q.constant_values(self.m, spec, self.rng) - (spec.kind == "norm"))]
        elif spec.kind == "experts":
            stem, part = spec.name.rsplit(".", 1)
            for expert in range(spec.shape[0]):
                yield from self.nvfp4(f"{stem}.{expert}.{part}", spec.shape[1:], compressed=not is_mtp)
                factor = spec.std / NVFP4_STD * (self.rng.uniform(0.75, 1.25) if self.m.random else 1)
                yield scalar(f"{stem}.{expert}.{part}.weight_scale_2", factor)
        else:
            yield from (self.mxfp8 if spec.kind == "matrix" and not is_mtp else self.plain)(
                spec.name, spec.shape, spec.std
            )

    def layer(self, index: int) -> Iterator[Stored]:
        for spec in q.layer(self.m, index):
            yield from self.store(spec)
        if index == self.m.layers:
            for name, half in zip(("embedding", "hidden"), np.hsplit(mtp_input(self.m.d), 2), strict=True):
                yield f"mtp.fc_{name}.weight", "BF16", half.shape, [bf16(np.ascontiguousarray(half))]

    def embedding(self) -> Iterator[Stored]:
        yield q.TRUNK + "embed_tokens.weight", "BF16", (self.m.vocab, self.m.d), map(bf16, q.embedding_rows(self.m))

    def head(self) -> Iterator[Stored]:
        m = self.m
        rows = q.windows(bf16(q.head_codes(m) * (m.d**-0.5 / 74)), m.d, q.HEAD_STRIDE, m.vocab)
        yield "lm_head.weight", "BF16", (m.vocab, m.d), q.head_rows(rows)
        for spec in q.last_mixer(m):
            yield from self.store(spec)

    def table(self) -> Iterator[Stored]:
        m, stem = self.m, f"{q.TRUNK}layers.{q.NGRAM_LAYER}.ple.ple_embedding."
        for name, numbers in {
            "layer_multipliers": q.MULTIPLIERS,
            "ngram_heads_offsets": m.head_offsets(),
            "ngram_heads_vocab_sizes": m.head_sizes(),
        }.items():
            yield stem + name, "I64", (len(numbers),), [np.array(numbers, np.int64)]
        yield scalar(stem + "ngram_embedding.weight_scale_2", 1 / NVFP4_STD)
        shape = (m.table_rows() // q.TABLE_SHARDS, q.TABLE_WIDTH)
        for shard in range(q.TABLE_SHARDS):
            yield from self.nvfp4(f"{stem}ngram_embedding.shard_{shard}", shape)

    def tower(self) -> Iterator[Stored]:
        """The published one is said to mix MXFP8 and NVFP4. Here the rows that are no multiple of 32 are NVFP4."""
        tower = tower_config(self.m.shape())
        d, ff = tower["hidden_size"], tower["intermediate_size"]
        block = {"norm1": (d,), "norm2": (d,), "attn.qkv": (3 * d, d), "attn.proj": (d, d)}
        block |= {"mlp.linear_fc1": (ff, d), "mlp.linear_fc2": (d, ff)}
        shapes: dict[str, tuple[int, ...]] = {
            f"blocks.{i}.{name}": shape for i in range(tower["depth"]) for name, shape in block.items()
        }
        shapes |= {"patch_embed.proj": (d, 3, 2, 16, 16), "merger.norm": (d,)}
        shapes |= {"merger.linear_fc1": (4 * d, 4 * d), "merger.linear_fc2": (self.m.d, 4 * d)}
        yield from self.plain("model.visual.pos_embed", (tower["num_position_embeddings"], d), d**-0.5)
        for part, shape in shapes.items():
            name = f"model.visual.{part}"
            yield f"{name}.bias", "BF16", shape[:1], [np.zeros(shape[0], np.uint16)]
            if len(shape) == 2 and shape[1] % 32:
                yield from self.nvfp4(name, shape)
                yield scalar(f"{name}.weight_scale_2", d**-0.5 / NVFP4_STD)
            else:
                yield from (self.mxfp8 if len(shape) == 2 else self.plain)(name, shape, d**-0.5)


def write_shard(m: Model, part: str | int, path: Path) -> list[str]:
    """`part` is a layer, or the name of one of Shard's methods. Gives the tensors' names."""
    shard = Shard(m, part if isinstance(part, int) else sum(part.encode()))
    tensors = list(shard.layer(part) if isinstance(part, int) else getattr(shard, part)())
    with path.open("wb", buffering=1 << 17) as out:
        out.write(header(tensor[:3] for tensor in tensors))
        for tensor in tensors:
            out.writelines(piece.data for piece in tensor[3])
    return [tensor[0] for tensor in tensors]


def config(m: Model) -> dict[str, object]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "model_type": "qwen4_exp_text",
        "hidden_size": m.d,
        "num_hidden_layers": m.layers,
        "full_attention_interval": 4,
        "vocab_size": m.vocab,
        "max_position_embeddings": 262144,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "eos_token_id": FIRST_CONTROL,
        "num_attention_heads": m.heads,
        "num_key_value_heads": m.kv,
        "head_dim": 256,
        "linear_num_key_heads": m.kh,
        "linear_num_value_heads": m.vh,
        "output_gate_type": "sigmoid",
        "num_experts": m.experts,
        "num_experts_per_tok": m.top,
        "moe_intermediate_size": m.ff,
        "shared_expert_intermediate_size": m.ff,
        "hc_count": q.STREAMS,
        "hc_lowrank": m.rank,
        "indexer_n_heads": q.INDEX_HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": q.INDEX_HEAD,
        "indexer_compress_ratio": q.INDEX_BLOCK,
        "indexer_budget": m.budget,
        "ple_layer_ids": [q.NGRAM_LAYER + 1],
        "ple_embed_dim": q.NGRAM_HEADS * q.TABLE_WIDTH,
        "ngram_vocab_size_base": m.head_rows,
        "split_ngram_parts": q.TABLE_SHARDS,
        "mtp_num_hidden_layers": 1,
    }
    return {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "tie_word_embeddings": False,
        "image_token_id": m.vocab - 1,
        "text_config": text,
        "vision_config": tower_config(m.shape()),
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
    }


def write(m: Model, folder: Path, workers: Executor) -> None:
    (folder / "tensors").mkdir(parents=True, exist_ok=True)
    parts: list[str | int] = ["embedding", "head", "table", "tower", *range(m.layers + 1)]
    names = [f"tensors/model-{i + 1:05}-of-{len(parts):05}.safetensors" for i in range(len(parts))]
    written = workers.map(write_shard, [m] * len(parts), parts, [folder / name for name in names])
    files = settings(m.shape(), False) | {"config.json": config(m)}
    tokenizer: Any = files["tokenizer.json"]
    ids = tokenizer["model"]["vocab"]
    tokenizer["added_tokens"] += [{"id": ids[text], "content": text, "special": True} for text in VISION if text in ids]
    files["generation_config.json"] = {"eos_token_id": [FIRST_CONTROL + 2, FIRST_CONTROL]}
    files["tokenizer_config.json"] = {"chat_template": TEMPLATE.with_name("chat_template.qwen3.8.jinja").read_text()}
    index = {tensor: name for name, tensors in zip(names, written, strict=True) for tensor in tensors}
    for name, content in (files | {"model.safetensors.index.json": {"weight_map": index}}).items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
