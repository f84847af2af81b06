"""The tensors of a made-up Qwen3.8-Flash-Next, apart from how a file stores them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from make_model import FIRST_WORD, LAST_WORD, Shape, chain_embedding

TRUNK = "model.language_model."
STREAMS, NGRAM_HEADS, TABLE_WIDTH, TABLE_SHARDS, NGRAM_LAYER = 4, 16, 160, 128, 1
INDEX_HEADS, INDEX_HEAD, INDEX_BLOCK = 4, 128, 4
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
HEAD_STRIDE = 32  # the head's rows are windows of one list, so far apart


@dataclasses.dataclass(frozen=True)
class Model:
    d: int = 2560
    layers: int = 48
    heads: int = 24
    kv: int = 2
    kh: int = 16
    vh: int = 48
    experts: int = 512
    top: int = 10
    ff: int = 640
    vocab: int = 248320
    rank: int = 320
    budget: int = 2048
    head_rows: int = 750_000  # the least of each n-gram head; the real model has 20,000,000
    random: bool = False  # no bigram chain, and no weight is constant

    def shape(self) -> Shape:
        return dataclasses.asdict(self)

    def head_sizes(self) -> list[int]:
        primes = (n for n in itertools.count(self.head_rows) if all(n % k for k in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, NGRAM_HEADS))

    def head_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.head_sizes()[:-1])]

    def table_rows(self) -> int:
        return -(-sum(self.head_sizes()) // TABLE_SHARDS) * TABLE_SHARDS


MODELS = {
    "flash-next": Model(),
    "tiny": Model(512, 4, 8, 2, 2, 6, 16, 4, 128, 2048, rank=64, budget=64, head_rows=100),
}


class Spec(NamedTuple):
    """`size` is the value of a norm or a constant, and otherwise the deviation of a product with unit inputs."""

    name: str
    gguf: str
    shape: tuple[int, ...]
    # A "matrix" is quantised in every published form, "plain" only in GGUF, and "float" nowhere. A "norm" is stored
    # less one in safetensors.
    kind: Literal["matrix", "plain", "float", "experts", "norm", "constant"]
    size: float = 1

    @property
    def std(self) -> float:
        return self.size / math.sqrt(self.shape[-1])


def stream_mixer(m: Model, name: str, gguf: str, output: float = 1, injects: bool = True) -> Iterator[Spec]:
    """Its gates are near a half, so the norm's weights are twice the size of its output."""
    wide = STREAMS * m.d
    yield Spec(f"{name}.hc_norm", f"{gguf}_norm", (wide,), "norm", 2 * output)
    yield Spec(f"{name}.input_mix_weight_down", f"{gguf}_down", (m.rank, wide), "plain", 2 if m.random else 1 / output)
    yield Spec(f"{name}.input_mix_weight_up", f"{gguf}_up", (wide, m.rank), "plain")
    if injects:
        yield Spec(f"{name}.block_inject_weight", f"{gguf}_inject", (STREAMS, wide), "float")


def attention(m: Model) -> Iterator[Spec]:
    yield Spec("q_proj", "attn_q", (m.heads * 512, m.d), "matrix")
    yield Spec("k_proj", "attn_k", (m.kv * 256, m.d), "matrix")
    yield Spec("v_proj", "attn_v", (m.kv * 256, m.d), "matrix")
    yield Spec("o_proj", "attn_output", (m.d, m.heads * 256), "matrix")
    yield Spec("indexer.index_qk_proj", "indexer", ((INDEX_HEADS + 1) * INDEX_HEAD, m.d), "matrix")
    for part in "qk":
        # Only sharp attention shows which tokens were chosen.
        yield Spec(f"{part}_norm", f"attn_{part}_norm", (256,), "norm", 1.75 if m.random else 1)
        yield Spec(f"indexer.{part}_layernorm", f"indexer.{part}_norm", (INDEX_HEAD,), "norm")


def delta_net(m: Model) -> Iterator[Spec]:
    channels = (2 * m.kh + m.vh) * 128
    yield Spec("in_proj_qkv", "attn_qkv", (channels, m.d), "matrix")
    yield Spec("in_proj_z", "attn_gate", (m.vh * 128, m.d), "matrix")
    yield Spec("in_proj_a", "ssm_alpha", (m.vh, m.d), "matrix")
    yield Spec("in_proj_b", "ssm_beta", (m.vh, m.d), "matrix")
    yield Spec("out_proj", "ssm_out", (m.d, m.vh * 128), "matrix")
    yield Spec("conv1d", "ssm_conv1d", (channels, 1, 4), "float")
    yield Spec("A_log", "ssm_a", (m.vh,), "constant", 0)
    yield Spec("dt_bias", "ssm_dt.bias", (m.vh,), "constant", -2)
    yield Spec("norm", "ssm_norm", (128,), "constant", 1.1)  # with the sigmoid, as large as make_model.py's with SiLU


def experts(m: Model) -> Iterator[Spec]:
    yield Spec("gate", "ffn_gate_inp", (m.experts, m.d), "float")
    yield Spec("shared_expert_gate", "ffn_gate_inp_shexp", (1, m.d), "float")
    for part, shape in {"gate": (m.ff, m.d), "up": (m.ff, m.d), "down": (m.d, m.ff)}.items():
        yield Spec(f"shared_expert.{part}_proj", f"ffn_{part}_shexp", shape, "matrix")
        yield Spec(f"experts.{part}_proj", f"ffn_{part}_exps", (m.experts, *shape), "experts")


def ngram_layer(m: Model) -> Iterator[Spec]:
    wide, values = STREAMS * m.d, NGRAM_HEADS * TABLE_WIDTH
    small = 1 if m.random else 0.1  # so that it adds little to what the layers add
    yield Spec("key_proj", "ple_key", (wide, values), "plain")
    yield Spec("value_proj", "ple_value", (m.d, values), "plain", small)
    yield Spec("conv1d", "ple_conv1d", (wide, 1, 4), "float", small)
    yield from (Spec(f"norm_{part}", f"ple_norm_{part}", (wide,), "norm") for part in ("key", "query", "conv"))


def layer(m: Model, index: int) -> Iterator[Spec]:
    """The MTP layer follows the model's last."""
    is_mtp = index == m.layers
    prefix = "mtp.layers.0." if is_mtp else f"{TRUNK}layers.{index}."
    mixer = ("self_attn.", attention(m)) if is_mtp or index % 4 == 3 else ("linear_attn.", delta_net(m))
    groups = [
        ("", stream_mixer(m, "attn_hyper_connection", "hc_attn")),
        ("", stream_mixer(m, "mlp_hyper_connection", "hc_ffn")),
        mixer,
        ("mlp.", experts(m)),
        ("ple.", ngram_layer(m) if index == NGRAM_LAYER else iter([])),
    ]
    for group, specs in groups:
        yield from (s._replace(name=prefix + group + s.name, gguf=f"blk.{index}.{s.gguf}") for s in specs)
    if is_mtp:
        gguf = f"blk.{index}.nextn."
        yield Spec("mtp.pre_fc_norm_embedding", gguf + "enorm", (m.d,), "norm")
        yield Spec("mtp.pre_fc_norm_hidden", gguf + "hnorm", (STREAMS * m.d,), "norm")
        yield from stream_mixer(m, "mtp.hyper_connection_mixer", gguf + "hc_head", injects=False)


def last_mixer(m: Model) -> Iterator[Spec]:
    return stream_mixer(m, TRUNK + "hyper_connection_mixer", "output_hc", 2.5, injects=False)


def constant_values(m: Model, spec: Spec, rng: np.random.Generator) -> np.ndarray:
    return spec.size + rng.uniform(-0.25, 0.25, spec.shape) * m.random


def head_codes(m: Model) -> np.ndarray:
    """The list whose windows are the head's rows, as integers with a deviation of 74."""
    return np.random.default_rng(1).integers(-127, 128, m.vocab * HEAD_STRIDE + m.d, dtype=np.int8)


def windows(values: np.ndarray, width: int, stride: int, count: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(values, width)[::stride][:count]


def head_rows(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Bytes and markers score zero, far below any successor."""
    yield np.zeros_like(rows[:FIRST_WORD], order="C")
    yield from (np.ascontiguousarray(rows[at : at + 4096]) for at in range(FIRST_WORD, len(rows), 4096))


def embedding_rows(m: Model) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(2)
    if m.random:
        return (rng.standard_normal((min(2048, m.vocab - at), m.d), np.float32) for at in range(0, m.vocab, 2048))
    rows = windows(head_codes(m).astype(np.float32) / 74, m.d, HEAD_STRIDE, min(m.vocab, LAST_WORD))
    return chain_embedding(rng, m.shape(), rows)


def repeated(pool: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """`size` items of the pool, from a random one on."""
    at = int(rng.integers(len(pool)))
    while size:
        piece = pool[at : at + size]
        yield piece
        size, at = size - len(piece), 0
