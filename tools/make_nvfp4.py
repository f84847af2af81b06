#!/usr/bin/env python3
"""Write a dense safetensors folder with random weights, in the mix of types of NVIDIA's NVFP4 checkpoints.

The feed-forward matrices and the head are NVFP4, the large mixer matrices FP8, and the rest BF16. It has no MTP layer
and measures plain decoding: the bytes that one token reads are printed. Needs numpy only.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from make_model import FIRST_CONTROL, FIRST_WORD, SHAPE_FIELDS, SHAPES, TEMPLATE, Shape, vocabulary
from safetensors_file import bf16, header, tensor_bytes

POOL_BYTES = 2 * 8_000_009  # twice a prime, so that rows do not repeat
SHARDS = 16
Tensor = tuple[str, str, tuple[int, ...], np.ndarray]  # name, dtype, shape, and bytes to repeat


def tensors(s: Shape, rng: np.random.Generator) -> Iterator[Tensor]:
    nibbles = rng.integers(0, 256, POOL_BYTES, dtype=np.uint8)
    e4m3 = np.where(nibbles & 127 == 127, 0, nibbles).astype(np.uint8)
    scales = 112 + nibbles % 15
    small = bf16(rng.standard_normal(POOL_BYTES // 2, np.float32) * s["d"] ** -0.5).view(np.uint8)

    def constant(name: str, value: float, *shape: int) -> Tensor:
        return name, "BF16", shape, bf16(np.full(math.prod(shape), value)).view(np.uint8)

    def factor(name: str, value: float) -> Tensor:
        return name, "F32", (), np.array([value], np.float32).view(np.uint8)

    def nvfp4(name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight", "U8", (rows, columns // 2), nibbles
        yield f"{name}.weight_scale", "F8_E4M3", (rows, columns // 16), scales
        yield factor(f"{name}.weight_scale_2", columns**-0.5 / 800)

    def fp8(name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight", "F8_E4M3", (rows, columns), e4m3
        yield factor(f"{name}.weight_scale", columns**-0.5 / 100)
        yield factor(f"{name}.input_scale", 1)

    d, values, channels = s["d"], s["vh"] * 128, (2 * s["kh"] + s["vh"]) * 128
    yield "model.embed_tokens.weight", "BF16", (s["vocab"], d), small
    yield constant("model.norm.weight", 0, d)
    yield from nvfp4("lm_head", s["vocab"], d)
    for i in range(s["layers"]):
        p = f"model.layers.{i}."
        yield constant(p + "input_layernorm.weight", 0, d)
        yield constant(p + "post_attention_layernorm.weight", 0, d)
        if i % 4 == 3:
            yield from fp8(p + "self_attn.q_proj", s["heads"] * 512, d)
            yield from fp8(p + "self_attn.k_proj", s["kv"] * 256, d)
            yield from fp8(p + "self_attn.v_proj", s["kv"] * 256, d)
            yield from fp8(p + "self_attn.o_proj", d, s["heads"] * 256)
            yield constant(p + "self_attn.q_norm.weight", 0, 256)
            yield constant(p + "self_attn.k_norm.weight", 0, 256)
        else:
            yield from fp8(p + "linear_attn.in_proj_qkv", channels, d)
            yield from fp8(p + "linear_attn.in_proj_z", values, d)
            yield from fp8(p + "linear_attn.out_proj", d, values)
            yield p + "linear_attn.in_proj_a.weight", "BF16", (s["vh"], d), small
            yield p + "linear_attn.in_proj_b.weight", "BF16", (s["vh"], d), small
            yield constant(p + "linear_attn.conv1d.weight", 0.5, channels, 1, 4)
            yield constant(p + "linear_attn.A_log", 0, s["vh"])
            yield constant(p + "linear_attn.dt_bias", -2, s["vh"])
            yield constant(p + "linear_attn.norm.weight", 1, 128)
        yield from nvfp4(p + "mlp.gate_proj", s["ff"], d)
        yield from nvfp4(p + "mlp.up_proj", s["ff"], d)
        yield from nvfp4(p + "mlp.down_proj", d, s["ff"])


def size_of(tensor: Tensor) -> int:
    return tensor_bytes(tensor[1], tensor[2])


def write_shard(path: Path, shard: list[Tensor]) -> None:
    with path.open("wb") as out:
        out.write(header(tensor[:3] for tensor in shard))
        for tensor in shard:
            pool = tensor[3]
            for left in range(size_of(tensor), 0, -len(pool)):
                out.write(pool[-left:].data)


def settings(s: Shape) -> dict[str, object]:
    tokens, _ = vocabulary(s["vocab"])
    markers = [{"id": i, "content": tokens[i], "special": True} for i in range(FIRST_CONTROL, FIRST_WORD - 1)]
    return {
        "config.json": {
            "model_type": "qwen3_5_text",
            "hidden_size": s["d"],
            "num_hidden_layers": s["layers"],
            "vocab_size": s["vocab"],
            "num_attention_heads": s["heads"],
            "num_key_value_heads": s["kv"],
            "head_dim": 256,
            "intermediate_size": s["ff"],
            "linear_num_key_heads": s["kh"],
            "linear_num_value_heads": s["vh"],
            "max_position_embeddings": 262144,
            "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
            "eos_token_id": FIRST_CONTROL + 2,
            "quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
        },
        "tokenizer.json": {
            "added_tokens": markers,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": ["t h", "th e"]},
        },
        "tokenizer_config.json": {"chat_template": TEMPLATE.read_text(encoding="utf-8")},
    }


def write(name: str, folder: Path) -> None:
    s = dict(zip(SHAPE_FIELDS, SHAPES[name], strict=True))
    table = sorted(tensors(s, np.random.default_rng(0)), key=size_of)
    shards = {f"model-{i + 1:05}-of-{SHARDS:05}.safetensors": table[i::SHARDS] for i in range(SHARDS)}
    index = {"weight_map": {tensor[0]: file for file, shard in shards.items() for tensor in shard}}
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        writes = [pool.submit(write_shard, folder / file, shard) for file, shard in shards.items()]
        for file, content in (settings(s) | {"model.safetensors.index.json": index}).items():
            (folder / file).write_text(json.dumps(content), encoding="utf-8")
        for done in writes:
            done.result()
    print(f"a token reads {sum(size_of(t) for t in table if 'embed_tokens' not in t[0]) / 1e9:.3f} GB of weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if not shape[6]])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write(args.shape, args.folder)
