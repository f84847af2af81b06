#!/usr/bin/env python3
"""Write a folder with a made-up Qwen3.8-Flash-Next: the real shapes and types, and make_model.py's bigram chain.

fp4-local is safetensors in the layout of NVIDIA's FP4-Local: 69 GiB, of which the n-gram table has 1 rather than 27.
gguf is a split 3-bit GGUF with its MTP companion: 58 GiB. Every core writes, so a memory-backed folder takes seconds.
Needs numpy only.
"""

import argparse
import dataclasses
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import qwen4_folder
import qwen4_gguf
from qwen4_tensors import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("form", choices=["fp4-local", "gguf"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=MODELS, default="flash-next")
    parser.add_argument("--layers", type=int, help="4 or more")
    parser.add_argument("--experts", type=int)
    parser.add_argument("--vocab", type=int, help="the size of the vocabulary")
    parser.add_argument("--head-rows", type=int, help="of each of the table's 16 heads; the real one has 20000000")
    parser.add_argument("--random", action="store_true", help="for comparing logits: no chain, no constant weights")
    parser.add_argument("--down", choices=["IQ4_NL", "Q2_0"], default="IQ4_NL", help="the GGUF experts' second type")
    args = parser.parse_args()
    given = {name: getattr(args, name) for name in ("layers", "experts", "vocab", "head_rows", "random")}
    model = dataclasses.replace(MODELS[args.shape], **{name: v for name, v in given.items() if v is not None})
    if model.layers < 4:
        parser.error("the fourth layer is the first with attention, so --layers must be 4 or more")
    with ProcessPoolExecutor() as workers:
        if args.form == "gguf":
            qwen4_gguf.write(model, args.folder, args.down, workers)
        else:
            qwen4_folder.write(model, args.folder, workers)


if __name__ == "__main__":
    main()
