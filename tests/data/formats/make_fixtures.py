"""Writes the files beside it with the `gguf` and `safetensors` packages, to check the readers and codecs by.

`gguf` must be llama.cpp's gguf-py of commit f5e6915c2 or later, since release 0.19 lacks Q2_0 and F8_E4M3.
"""

from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from gguf import GGMLQuantizationType as Type

HERE = Path(__file__).parent
SHAPE = (2, 512)
# Where a block keeps its FP16 factors.
FACTORS = {
    Type.Q8_0: [0],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
}
FACTORS |= {Type.Q4_1: [0, 2], Type.Q5_1: [0, 2], Type.MXFP4: [], Type.NVFP4: []}
FACTORS |= {
    Type[name]: [0] for name in ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")
}
FACTORS |= {Type.IQ1_S: [0], Type.IQ1_M: [54], Type.TQ1_0: [52], Type.TQ2_0: [64]}
FACTORS |= {Type["Q1_0"]: [0], Type["Q2_0"]: [0], Type["F8_E4M3"]: []}


def random_blocks(rng: np.random.Generator, kind: Type) -> np.ndarray:
    """Every bit is random, but the factors are finite."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (SHAPE[0] * SHAPE[1] // values, size), dtype=np.uint8)
    for at in FACTORS[kind]:
        blocks[:, at + 1] &= 0xBF
    if kind == Type.MXFP4:
        blocks[:4, 0] = [0, 1, 2, 255]
    if kind == Type.NVFP4:
        blocks[0, :4] = [0, 1, 0x7E, 0x7F]
    if kind.name == "F8_E4M3":
        blocks[blocks & 0x7F == 0x7F] = 0
    return blocks.reshape(SHAPE[0], -1)


def awkward_floats(rng: np.random.Generator) -> np.ndarray:
    """Numbers of every size that FP16 has and some it lacks, with ties of both formats."""
    values = (rng.normal(size=SHAPE) * 2.0 ** rng.integers(-28, 18, SHAPE)).astype(np.float32)
    bits = values.view(np.uint32)
    bits[0, :100] = bits[0, :100] & 0xFFFFE000 | 0x1000
    bits[0, 100:200] = bits[0, 100:200] & 0xFFFF0000 | 0x8000
    values[1, :8] = [0.0, -0.0, 65504, 65519.9, 65520, np.inf, 2.0**-25, 3 * 2.0**-25]
    return values


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_codecs() -> None:
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(HERE / "codecs.gguf", "none")
    floats = awkward_floats(rng)
    writer.add_tensor("floats", floats)
    with np.errstate(over="ignore"):
        stored = {kind: gguf.quantize(floats, kind).view(np.uint8) for kind in (Type.F32, Type.F16, Type.BF16)}
    for kind, raw in (stored | {kind: random_blocks(rng, kind) for kind in FACTORS}).items():
        writer.add_tensor(f"{kind.name}.weight", raw, raw_dtype=kind)
        with np.errstate(over="ignore"):
            writer.add_tensor(f"{kind.name}.decoded", gguf.dequantize(raw, kind))
    finish(writer)


def write_split() -> None:
    writer = gguf.GGUFWriter(HERE / "split.gguf", "none", split_max_tensors=1)
    for bits in (8, 16, 32, 64):
        getattr(writer, f"add_int{bits}")(f"i{bits}", -bits)
        getattr(writer, f"add_uint{bits}")(f"u{bits}", 2 ** min(bits, 63) - 1)
    writer.add_float32("f32", 0.5)
    writer.add_float64("f64", 0.1)
    writer.add_bool("flag", True)
    writer.add_string("text", "h\u00e9llo")
    writer.add_array("integers", [3, -4])
    writer.add_array("strings", ["a", "bc"])
    writer.add_tensor("first", np.arange(6, dtype=np.float32).reshape(2, 3))
    writer.add_tensor("second", np.arange(5, dtype=np.float16))
    writer.add_tensor("third", np.zeros((1, 292), np.uint8), raw_dtype=Type.Q8_K)
    finish(writer)


def write_safetensors() -> None:
    tensors: dict[str, np.ndarray] = {
        "first": np.arange(6, dtype=np.float32).reshape(2, 3),
        "second": np.arange(5, dtype=np.float16),
        "third": np.arange(2, dtype=np.int64),
    }
    safetensors.numpy.save_file(tensors, HERE / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    write_codecs()
    write_split()
    write_safetensors()
