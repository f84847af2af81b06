"""What the tools that write safetensors files share."""

import json
import math
import struct
from collections.abc import Iterable

import numpy as np

ITEM_BYTES = {"I64": 8, "F32": 4, "U32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}


def bf16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def tensor_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * ITEM_BYTES[dtype]


def header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> bytes:
    """For tensors of these names, types and shapes, whose bytes follow in the same order."""
    entries, begin = {}, 0
    for name, dtype, shape in tensors:
        end = begin + tensor_bytes(dtype, shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text
