#!/usr/bin/env python3
"""Writes an mmproj file with made-up weights, in the shape of a published vision tower. It needs only numpy.

tools/make_tower.py large 2048 models/mmproj-BF16.gguf      (for the 35B, whose width is 2048)
"""

import argparse
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from make_model import Value, string, value

ALIGNMENT = 32
F32, BF16 = 0, 30
POOL = 1_000_003  # prime, so tiling never repeats a row


class Tower(NamedTuple):
    blocks: int
    width: int
    heads: int
    feed_forward: int


TOWERS = {
    "tiny": Tower(2, 128, 2, 80),
    "small": Tower(12, 768, 12, 3072),
    "medium": Tower(24, 1024, 16, 4096),
    "large": Tower(27, 1152, 16, 4304),
}


def shapes(tower: Tower, output: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    w, cell = tower.width, 4 * tower.width
    block = {"ln1": (w,), "attn_qkv": (3 * w, w), "attn_out": (w, w), "ln2": (w,)}
    block |= {"ffn_up": (tower.feed_forward, w), "ffn_down": (w, tower.feed_forward)}
    parts = {f"v.blk.{i}.{name}": shape for i in range(tower.blocks) for name, shape in block.items()}
    parts |= {"v.patch_embd": (w, 3, 16, 16), "v.post_ln": (w,), "mm.0": (cell, cell), "mm.2": (output, cell)}
    for name, shape in parts.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]
    yield "v.patch_embd.weight.1", (w, 3, 16, 16)
    yield "v.position_embd.weight", (48 * 48, w)


def write(tower: Tower, output: int, path: Path) -> None:
    keys: dict[str, Value] = {
        "general.architecture": "clip",
        "clip.projector_type": "qwen3vl_merger",
        "clip.vision.block_count": tower.blocks,
        "clip.vision.embedding_length": tower.width,
        "clip.vision.feed_forward_length": tower.feed_forward,
        "clip.vision.attention.head_count": tower.heads,
        "clip.vision.attention.layer_norm_epsilon": 1e-6,
        "clip.vision.projection_dim": output,
        "clip.vision.image_size": 768,
        "clip.vision.patch_size": 16,
        "clip.vision.spatial_merge_size": 2,
    }
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(POOL, dtype=np.float32)
    table = list(shapes(tower, output))
    head = b"GGUF" + struct.pack("<IQQ", 3, len(table), len(keys))
    head += b"".join(string(key) + value(setting) for key, setting in keys.items())
    tensors, offset = [], 0
    for name, shape in table:
        if len(shape) == 1:
            tensors.append(0.1 * rng.standard_normal(shape, dtype=np.float32) + np.float32(name.endswith("weight")))
        else:
            scaled = np.roll(pool, rng.integers(POOL)) * np.float32(math.prod(shape[1:]) ** -0.5)
            tensors.append(np.resize((scaled.view(np.uint32) >> 16).astype(np.uint16), shape))
        kind = F32 if len(shape) == 1 else BF16
        head += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        offset += tensors[-1].nbytes + -tensors[-1].nbytes % ALIGNMENT
    with path.open("wb") as file:
        for part in np.frombuffer(head, np.uint8), *tensors:
            file.write(part.data)
            file.write(bytes(-file.tell() % ALIGNMENT))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=TOWERS)
    parser.add_argument("width", type=int, help="of the model's embeddings")
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    write(TOWERS[args.size], args.width, args.path)
