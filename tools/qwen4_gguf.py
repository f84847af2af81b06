"""Writes a made-up Qwen3.8-Flash-Next as a split 3-bit GGUF, with its MTP block in a `shared` companion."""

import functools
import math
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import qwen4_tensors as q
from make_model import (
    FIRST_CONTROL,
    TEMPLATE,
    TYPES,
    Value,
    half,
    metadata,
    mtp_input,
    q8_0,
    random_blocks,
    string,
    value,
)
from qwen4_tensors import Model, Spec, repeated

POOL_BLOCKS = 200_003  # a prime, so that rows do not repeat
Stored = tuple[str, str, tuple[int, ...], Iterable[np.ndarray]]  # name, type, shape, and its bytes in pieces


@functools.cache
def pool(kind: str, std: float) -> np.ndarray:
    rng = np.random.default_rng(3)
    if kind == "F32":
        return rng.standard_normal(2_000_003, np.float32) * np.float32(std)
    return random_blocks(rng, kind, POOL_BLOCKS, std)


def pooled(name: str, kind: str, shape: tuple[int, ...], std: float, rng: np.random.Generator) -> Stored:
    return f"{name}.weight", kind, shape, repeated(pool(kind, std), math.prod(shape) // TYPES[kind][1], rng)


def store(m: Model, spec: Spec, down: str, rng: np.random.Generator) -> Iterator[Stored]:
    shape = tuple(size for size in spec.shape if size > 1)
    if spec.kind in ("norm", "constant"):
        values = q.constant_values(m, spec, rng).astype(np.float32)
        name = spec.gguf if spec.gguf.endswith(("ssm_a", ".bias")) else f"{spec.gguf}.weight"
        yield name, "F32", shape, [-np.exp(values) if name.endswith("ssm_a") else values]
    elif spec.gguf.endswith("indexer"):
        yield pooled(f"{spec.gguf}.q_proj", "Q8_0", (shape[0] - q.INDEX_HEAD, m.d), spec.std, rng)
        yield pooled(f"{spec.gguf}.k_proj", "Q8_0", (q.INDEX_HEAD, m.d), spec.std, rng)
    elif spec.kind == "experts" and not spec.name.startswith("mtp."):
        yield pooled(spec.gguf, down if "down" in spec.gguf else "IQ3_XXS", shape, spec.std, rng)
    else:
        yield pooled(spec.gguf, "F32" if spec.kind == "float" else "Q8_0", shape, spec.std, rng)


def tensors_of(m: Model, part: str | int, down: str) -> Iterator[Stored]:
    rng = np.random.default_rng([5, part if isinstance(part, int) else sum(part.encode())])
    if part == "embedding":
        yield "token_embd.weight", "Q8_0", (m.vocab, m.d), map(q8_0, q.embedding_rows(m))
    elif part == "table":
        yield pooled("per_layer_token_embd", "IQ4_NL", (m.table_rows(), q.TABLE_WIDTH), 1, rng)
    elif part == "head":
        codes = q.head_codes(m).view(np.uint8).reshape(-1, 32)
        blocks = np.concatenate([np.tile(half(m.d**-0.5 / 74), (len(codes), 1)), codes], 1).reshape(-1)
        rows = q.windows(blocks, m.d // 32 * 34, q.HEAD_STRIDE // 32 * 34, m.vocab)
        yield "output.weight", "Q8_0", (m.vocab, m.d), q.head_rows(rows)
    elif part == m.layers:
        yield f"blk.{part}.nextn.eh_proj.weight", "Q8_0", (m.d, 2 * m.d), [q8_0(mtp_input(m.d))]
    for spec in q.layer(m, part) if isinstance(part, int) else q.last_mixer(m) if part == "head" else []:
        yield from store(m, spec, down, rng)


def wide_integers(numbers: list[int]) -> bytes:
    return struct.pack(f"<IIQ{len(numbers)}Q", 9, 10, len(numbers), *numbers)


def model_metadata(m: Model, is_companion: bool) -> dict[str, Value]:
    own: dict[str, Value] = {
        "block_count": m.layers + is_companion,
        "hyper_connection.count": q.STREAMS,
        "hyper_connection.low_rank": m.rank,
        "attention.indexer.head_count": q.INDEX_HEADS,
        "attention.indexer.key_length": q.INDEX_HEAD,
        "attention.indexer.top_k": m.budget,
        "attention.compress_ratios": [
            q.INDEX_BLOCK * (i % 4 == 3 or i == m.layers) for i in range(m.layers + is_companion)
        ],
    }
    keys = {key.replace("qwen35moe", "qwen4exp"): v for key, v in metadata("flash-next", m.shape()).items()}
    if not is_companion:
        del keys["qwen4exp.nextn_predict_layers"]
        own |= {
            "ple.layers": [q.NGRAM_LAYER],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": q.NGRAM_HEADS // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": FIRST_CONTROL,
            "ple.image_token_id": m.vocab - 1,
            "embedding_length_per_layer_input": q.TABLE_WIDTH,
            "ple.layer_multipliers": wide_integers(q.MULTIPLIERS),
            "ple.head_offsets": wide_integers(m.head_offsets()),
            "ple.head_vocab_sizes": wide_integers(m.head_sizes()),
        }
    keys["general.architecture"] = "qwen4exp"
    keys["tokenizer.chat_template"] = TEMPLATE.with_name("chat_template.qwen3.8.jinja").read_text()
    return keys | {f"qwen4exp.{key}": v for key, v in own.items()}


def write_file(path: Path, keys: dict[str, Value], tensors: list[Stored]) -> None:
    with path.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
        out.writelines(string(key) + value(v) for key, v in keys.items())
        offset = 0
        for name, kind, shape, _ in tensors:
            out.write(
                string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], TYPES[kind][0], offset)
            )
            size = math.prod(shape) // TYPES[kind][1] * TYPES[kind][2]
            offset += size + -size % 32
        for tensor in tensors:
            out.write(bytes(-out.tell() % 32))
            out.writelines(piece.data for piece in tensor[3])
        out.write(bytes(-out.tell() % 32))


def write_part(m: Model, part: str | int, down: str, path: Path, keys: dict[str, Value]) -> int:
    """Gives the number of its tensors."""
    tensors = list(tensors_of(m, part, down))
    write_file(path, model_metadata(m, True) if part == m.layers else keys, tensors)
    return len(tensors)


def write(m: Model, folder: Path, down: str, workers: Executor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parts: list[str | int] = ["embedding", "head", "table", *range(m.layers)]
    count = len(parts) + 1  # the first shard has the metadata alone

    def shard(index: int) -> tuple[Path, dict[str, Value]]:
        keys: dict[str, Value] = {"split.no": struct.pack("<IH", 2, index), "split.count": struct.pack("<IH", 2, count)}
        return folder / f"bigram-IQ3_XXS-{index + 1:05}-of-{count:05}.gguf", keys

    companion = workers.submit(write_part, m, m.layers, down, folder / "mtp-bigram-shared-Q8_0.gguf", {})
    shards = [workers.submit(write_part, m, part, down, *shard(i + 1)) for i, part in enumerate(parts)]
    path, keys = shard(0)
    keys |= model_metadata(m, False)
    keys["split.tensors.count"] = struct.pack("<Ii", 5, sum(done.result() for done in shards))
    write_file(path, keys, [])
    companion.result()
