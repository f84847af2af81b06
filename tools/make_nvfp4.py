#!/usr/bin/env python3
"""Write a dense safetensors folder with random weights, in the mix of types of NVIDIA's NVFP4 checkpoints.

The feed-forward matrices and the head are NVFP4, the large mixer matrices FP8, and the rest BF16. It has no MTP layer
and measures plain decoding: the bytes that one token reads are printed. Needs numpy only.

With --unsloth it has the tensors and files of unsloth/Qwen3.8-27B-NVFP4 instead. That is compressed-tensors, with FP8
in the head and in the last eighth of the feed-forward matrices, a vision tower, and MTP in model_mtp.safetensors. Its
embedding and head form make_model.py's bigram chain, so MTP's drafts are both accepted and rejected.
"""

import argparse
import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from make_model import (
    FIRST_CONTROL,
    FIRST_WORD,
    LAST_WORD,
    SHAPE_FIELDS,
    SHAPES,
    TEMPLATE,
    Shape,
    chain_embedding,
    mtp_input,
    vocabulary,
)
from safetensors_file import bf16, header, tensor_bytes

POOL_BYTES = 2 * 8_000_009  # twice a prime, so that rows do not repeat
SHARDS = 16
Tensor = tuple[str, str, tuple[int, ...], np.ndarray]  # name, dtype, shape, and bytes to repeat
Matrix = Callable[[str, int, int], Iterator[Tensor]]  # from a name, rows and columns to the tensors that hold it
E4M3_STD = 100  # of codes drawn evenly
NVFP4_STD = 800  # of codes times block scales, as Pools draws them


def constant(name: str, value: float, *shape: int) -> Tensor:
    return name, "BF16", shape, bf16(np.full(math.prod(shape), value)).view(np.uint8)


def factor(name: str, value: float, *shape: int) -> Tensor:
    return name, "F32", shape, np.array([value], np.float32).view(np.uint8)


def finite_e4m3(codes: np.ndarray) -> np.ndarray:
    return np.where(codes & 127 == 127, 0, codes).astype(np.uint8)


def e4m3_values(codes: np.ndarray) -> np.ndarray:
    code = np.arange(256)
    exponent, mantissa = code >> 3 & 15, code & 7
    magnitude = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.where(code & 128, -magnitude, magnitude).astype(np.float32)[codes]


class Pools:
    """Random bytes of each type, and the matrices that repeat them."""

    def __init__(self, rng: np.random.Generator, width: int) -> None:
        self.nibbles = rng.integers(0, 256, POOL_BYTES, dtype=np.uint8)
        self.e4m3 = finite_e4m3(self.nibbles)
        self.scales = 112 + self.nibbles % 15
        self.small = bf16(rng.standard_normal(POOL_BYTES // 2, np.float32) * width**-0.5).view(np.uint8)

    def plain(self, name: str, *shape: int) -> Iterator[Tensor]:
        yield f"{name}.weight", "BF16", shape, self.small

    def modelopt_nvfp4(self, name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight", "U8", (rows, columns // 2), self.nibbles
        yield f"{name}.weight_scale", "F8_E4M3", (rows, columns // 16), self.scales
        yield factor(f"{name}.weight_scale_2", columns**-0.5 / NVFP4_STD)

    def modelopt_fp8(self, name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight", "F8_E4M3", (rows, columns), self.e4m3
        yield factor(f"{name}.weight_scale", columns**-0.5 / E4M3_STD)
        yield factor(f"{name}.input_scale", 1)

    def compressed_nvfp4(self, name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight_packed", "U8", (rows, columns // 2), self.nibbles
        yield f"{name}.weight_scale", "F8_E4M3", (rows, columns // 16), self.scales
        yield factor(f"{name}.weight_global_scale", columns**0.5 * NVFP4_STD, 1)
        yield factor(f"{name}.input_global_scale", 1, 1)

    def compressed_fp8(self, name: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield f"{name}.weight", "F8_E4M3", (rows, columns), self.e4m3
        yield constant(f"{name}.weight_scale", columns**-0.5 / E4M3_STD, rows, 1)


def layer(s: Shape, pools: Pools, p: str, attention: bool, mixer: Matrix, ffn: Matrix) -> Iterator[Tensor]:
    d, values, channels = s["d"], s["vh"] * 128, (2 * s["kh"] + s["vh"]) * 128
    yield constant(p + "input_layernorm.weight", 0, d)
    yield constant(p + "post_attention_layernorm.weight", 0, d)
    if attention:
        yield from mixer(p + "self_attn.q_proj", s["heads"] * 512, d)
        yield from mixer(p + "self_attn.k_proj", s["kv"] * 256, d)
        yield from mixer(p + "self_attn.v_proj", s["kv"] * 256, d)
        yield from mixer(p + "self_attn.o_proj", d, s["heads"] * 256)
        yield constant(p + "self_attn.q_norm.weight", 0, 256)
        yield constant(p + "self_attn.k_norm.weight", 0, 256)
    else:
        yield from mixer(p + "linear_attn.in_proj_qkv", channels, d)
        yield from mixer(p + "linear_attn.in_proj_z", values, d)
        yield from mixer(p + "linear_attn.out_proj", d, values)
        yield from pools.plain(p + "linear_attn.in_proj_a", s["vh"], d)
        yield from pools.plain(p + "linear_attn.in_proj_b", s["vh"], d)
        yield constant(p + "linear_attn.conv1d.weight", 0.5, channels, 1, 4)
        yield constant(p + "linear_attn.A_log", 0, s["vh"])
        yield constant(p + "linear_attn.dt_bias", -2, s["vh"])
        yield constant(p + "linear_attn.norm.weight", 1, 128)
    yield from ffn(p + "mlp.gate_proj", s["ff"], d)
    yield from ffn(p + "mlp.up_proj", s["ff"], d)
    yield from ffn(p + "mlp.down_proj", d, s["ff"])


def nvidia_tensors(s: Shape, pools: Pools) -> Iterator[Tensor]:
    yield from pools.plain("model.embed_tokens", s["vocab"], s["d"])
    yield constant("model.norm.weight", 0, s["d"])
    yield from pools.modelopt_nvfp4("lm_head", s["vocab"], s["d"])
    for i in range(s["layers"]):
        yield from layer(s, pools, f"model.layers.{i}.", i % 4 == 3, pools.modelopt_fp8, pools.modelopt_nvfp4)


def tower_config(s: Shape) -> dict[str, int]:
    """The published vision tower. A model narrower than any published one gets one block of it."""
    return {
        "depth": 27 if s["d"] >= 1024 else 1,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": s["d"],
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }


def tower_tensors(s: Shape, pools: Pools) -> Iterator[Tensor]:
    tower = tower_config(s)
    d, ff = tower["hidden_size"], tower["intermediate_size"]
    block = {
        "norm1": (d,),
        "norm2": (d,),
        "attn.qkv": (3 * d, d),
        "attn.proj": (d, d),
        "mlp.linear_fc1": (ff, d),
        "mlp.linear_fc2": (d, ff),
    }
    biased = {f"blocks.{i}.{name}": shape for i in range(tower["depth"]) for name, shape in block.items()} | {
        "patch_embed.proj": (d, 3, tower["temporal_patch_size"], tower["patch_size"], tower["patch_size"]),
        "merger.norm": (d,),
        "merger.linear_fc1": (4 * d, 4 * d),
        "merger.linear_fc2": (s["d"], 4 * d),
    }
    yield from pools.plain("model.visual.pos_embed", tower["num_position_embeddings"], d)
    for name, shape in biased.items():
        yield from pools.plain(f"model.visual.{name}", *shape)
        yield constant(f"model.visual.{name}.bias", 0, shape[0])


def unsloth_tensors(s: Shape, pools: Pools, rng: np.random.Generator) -> Iterator[Tensor]:
    d, vocab, trunk = s["d"], s["vocab"], "model.language_model."
    head = finite_e4m3(rng.integers(0, 256, (vocab, d), dtype=np.uint8))
    rows = e4m3_values(head[:LAST_WORD])
    rows /= E4M3_STD
    embedding = np.concatenate([bf16(part) for part in chain_embedding(rng, s, rows)])
    head[:FIRST_WORD] = 0  # bytes and markers score zero, far below any successor
    yield trunk + "embed_tokens.weight", "BF16", (vocab, d), embedding.reshape(-1).view(np.uint8)
    yield constant(trunk + "norm.weight", 1.5, d)
    yield "lm_head.weight", "F8_E4M3", (vocab, d), head.reshape(-1)
    yield constant("lm_head.weight_scale", d**-0.5 / E4M3_STD, vocab, 1)
    for i in range(s["layers"]):
        p, attention = f"{trunk}layers.{i}.", i % 4 == 3
        ffn = pools.compressed_nvfp4 if i < 7 * s["layers"] // 8 else pools.compressed_fp8
        yield from layer(s, pools, p, attention, pools.compressed_fp8, ffn)
        if attention:
            yield from (constant(f"{p}self_attn.{name}_scale", 1, 1) for name in "kv")
    yield from tower_tensors(s, pools)


def mtp_tensors(s: Shape, pools: Pools) -> Iterator[Tensor]:
    yield "mtp.fc.weight", "BF16", (s["d"], 2 * s["d"]), bf16(mtp_input(s["d"])).reshape(-1).view(np.uint8)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        yield constant(f"mtp.{name}.weight", 0, s["d"])
    yield from layer(s, pools, "mtp.layers.0.", True, pools.plain, pools.plain)


def size_of(tensor: Tensor) -> int:
    return tensor_bytes(tensor[1], tensor[2])


def write_shard(path: Path, shard: list[Tensor]) -> None:
    with path.open("wb") as out:
        out.write(header(tensor[:3] for tensor in shard))
        for tensor in shard:
            pool = tensor[3]
            for left in range(size_of(tensor), 0, -len(pool)):
                out.write(pool[-left:].data)


def config(s: Shape, unsloth: bool) -> dict[str, object]:
    text = {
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
    }
    if not unsloth:
        return text | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}}
    late_layers = "|".join(map(str, range(7 * s["layers"] // 8, s["layers"])))
    fp8 = {
        "format": "float-quantized",
        "targets": [r"re:.*(attn\.([qkvo]|out)_proj|in_proj_(qkv|z)|lm_head)$", rf"re:.*\.({late_layers})\.mlp\..*"],
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True},
    }
    nvfp4 = {
        "format": "nvfp4-pack-quantized",
        "targets": [r"re:.*mlp\.(gate|up|down)_proj$"],
        "weights": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "symmetric": True},
    }
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text | {"mtp_num_hidden_layers": 1},
        "vision_config": tower_config(s),
        "tie_word_embeddings": False,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {"group_0": fp8, "group_1": nvfp4},
            "kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True},
            "ignore": ["re:^mtp.*", "re:.*visual.*"],
        },
    }


def settings(s: Shape, unsloth: bool) -> dict[str, object]:
    tokens, _ = vocabulary(s["vocab"])
    markers = [{"id": i, "content": tokens[i], "special": True} for i in range(FIRST_CONTROL, FIRST_WORD - 1)]
    return {
        "config.json": config(s, unsloth),
        "tokenizer.json": {
            "added_tokens": markers,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": ["t h", "th e"]},
        },
        "tokenizer_config.json": {"chat_template": TEMPLATE.read_text(encoding="utf-8")},
    }


def write(name: str, folder: Path, unsloth: bool) -> None:
    s = dict(zip(SHAPE_FIELDS, SHAPES[name], strict=True))
    rng = np.random.default_rng(0)
    pools = Pools(rng, s["d"])
    if unsloth:
        table = list(unsloth_tensors(s, pools, rng))
        shards = {"model.safetensors": table, "model_mtp.safetensors": list(mtp_tensors(s, pools))}
    else:
        table = sorted(nvidia_tensors(s, pools), key=size_of)
        shards = {f"model-{i + 1:05}-of-{SHARDS:05}.safetensors": table[i::SHARDS] for i in range(SHARDS)}
    index = {"weight_map": {tensor[0]: file for file, shard in shards.items() for tensor in shard}}
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        writes = [pool.submit(write_shard, folder / file, shard) for file, shard in shards.items()]
        for file, content in (settings(s, unsloth) | {"model.safetensors.index.json": index}).items():
            (folder / file).write_text(json.dumps(content), encoding="utf-8")
        for done in writes:
            done.result()
    read = sum(size_of(t) for t in table if "embed_tokens" not in t[0] and "visual" not in t[0])
    print(f"a token reads {read / 1e9:.3f} GB of weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if not shape[6]])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unsloth", action="store_true", help="the layout of unsloth's checkpoint, with MTP")
    args = parser.parse_args()
    write(args.shape, args.folder, args.unsloth)
