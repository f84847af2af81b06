#!/usr/bin/env python3
"""Write a block draft with a published shape and random weights, for timing it with the benchmark model.

It costs what the published draft costs, and its drafts are wrong. Needs numpy only.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors_file import bf16, header

VOCABULARY, RANK, REDUCED = 248320, 256, 32000
SLIDING, FULL = "sliding_attention", "full_attention"
BACKBONE_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
TAPS_35B, TAPS_27B = [1, 6, 11, 16, 22, 27, 32, 37], [5, 19, 33, 47, 61]
# name: (backbone, layers, window, taps, block, rows of its own head)
SHAPES = {
    "35b-dflash": ((2048, 6144, 32, 8, 128), 5 * [SLIDING] + [FULL], 4096, TAPS_35B, 16, 0),
    "35b-dflash2": ((2048, 6144, 32, 8, 128), 6 * [SLIDING], 2048, TAPS_35B, 8, 0),
    "35b-dspark": ((2048, 6144, 16, 2, 256), 5 * [SLIDING], 2048, [1, 9, 19, 29, 36], 8, REDUCED),
    "27b-dflash2": ((5120, 17408, 32, 8, 128), 5 * [SLIDING], 2048, TAPS_27B, 8, 0),
    "27b-dspark": ((5120, 17408, 32, 8, 128), 5 * [FULL], None, TAPS_27B, 7, 0),
}


def configuration(name: str) -> dict[str, Any]:
    backbone, layers, window, taps, block, _ = SHAPES[name]
    own: dict[str, Any] = {"target_layer_ids": taps, "block_size": block, "mask_token_id": 248077}
    if name.endswith("dflash2"):
        own |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 16}
        own |= {"causal": False}
    if name.endswith("dspark"):
        own |= {"markov_rank": RANK}
    layout = {"num_hidden_layers": len(layers), "layer_types": layers, "sliding_window": window, "rope_theta": 1e7}
    return dict(zip(BACKBONE_FIELDS, backbone, strict=True)) | layout | {"vocab_size": VOCABULARY, "dflash_config": own}


def tensor_shapes(name: str) -> dict[str, tuple[int, ...]]:
    (width, inner, heads, kv_heads, size), layers, _, taps, _, head_rows = SHAPES[name]
    shapes = {"fc.weight": (width, len(taps) * width), "hidden_norm.weight": (width,), "norm.weight": (width,)}
    layer = {
        "self_attn.q_proj.weight": (heads * size, width),
        "self_attn.o_proj.weight": (width, heads * size),
        "mlp.down_proj.weight": (width, inner),
        **{f"self_attn.{part}_proj.weight": (kv_heads * size, width) for part in "kv"},
        **{f"self_attn.{part}_norm.weight": (size,) for part in "qk"},
        **{f"mlp.{part}_proj.weight": (inner, width) for part in ("gate", "up")},
        **{f"{part}_layernorm.weight": (width,) for part in ("input", "post_attention")},
    }
    if name.endswith("dflash2"):
        for part in ("attention_conv", "mlp_conv"):
            layer |= {f"{part}.base_kernel": (2, 2, width), f"{part}.kernel_projection.weight": (width // 4, width)}
        shapes |= {f"candidate_selector.{part}_codebook": (VOCABULARY, RANK) for part in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, width)
    if name.endswith("dspark"):
        shapes["markov_head.markov_w1.weight"] = (VOCABULARY, RANK)
        shapes["markov_head.markov_w2.weight"] = (head_rows or VOCABULARY, RANK)
        shapes |= {"confidence_head.proj.weight": (1, width + RANK), "confidence_head.proj.bias": (1,)}
    if head_rows:
        shapes |= {"lm_head.weight": (head_rows, width), "d2t": (head_rows,)}
    return shapes | {f"layers.{i}.{key}": shape for i in range(len(layers)) for key, shape in layer.items()}


def write(name: str, folder: Path) -> None:
    pool = bf16(np.random.default_rng(0).normal(0, 0.02, 1_000_003))  # a prime, so that no two rows are alike
    shapes = tensor_shapes(name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(configuration(name), indent=2) + "\n")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header((key, "I64" if key == "d2t" else "BF16", shape) for key, shape in shapes.items()))
        for key, shape in shapes.items():
            if key == "d2t":
                file.write(np.zeros(shape, np.int64).data)
            else:
                file.write((bf16(np.ones(shape)) if "norm" in key or "base" in key else np.resize(pool, shape)).data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write(args.shape, args.folder)
