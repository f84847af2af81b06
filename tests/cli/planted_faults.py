"""Mistakes that converters make, each of which leaves a GGUF file that still loads."""

import numpy as np
from gguf_edits import EditedGguf

HEAD_SIZE = 128


def value_heads_in_the_wrong_order(model: EditedGguf) -> None:
    """They stay grouped by key head, as safetensors have them, where GGUF has them tiled."""
    keys, values = model.setting("ssm.group_count"), model.setting("ssm.time_step_rank")
    heads = np.arange(values).reshape(-1, keys).T.ravel()
    rows = (heads[:, None] * HEAD_SIZE + np.arange(HEAD_SIZE)).ravel()
    after_keys = np.concatenate([np.arange(2 * keys * HEAD_SIZE), 2 * keys * HEAD_SIZE + rows])
    orders = {
        "attn_qkv.weight": after_keys,
        "ssm_conv1d.weight": after_keys,
        "attn_gate.weight": rows,
        "ssm_out.weight": (slice(None), rows),
    } | dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"], heads)
    for name in list(model.tensors):
        if (order := orders.get(name.split(".", 2)[-1])) is not None:
            model.store(name, model.values(name)[order])


def norms_without_their_one(model: EditedGguf) -> None:
    for name in list(model.tensors):
        if name.endswith("norm.weight") and "ssm_norm" not in name:
            model.store(name, model.values(name) - 1)


def another_models_mtp(model: EditedGguf) -> None:
    """A model that was trained apart has other features in each dimension, so this shuffles the block's dimensions."""
    width = model.setting("embedding_length")
    order = np.random.default_rng(1).permutation(width)
    for name in model.mtp_tensors():
        values = model.values(name)
        if "eh_proj" in name:
            model.store(name, values[order][:, np.concatenate([order, width + order])])
        elif "attn_output" in name or "ffn_down" in name:
            model.store(name, values[..., order, :])
        elif "q_norm" not in name and "k_norm" not in name:
            model.store(name, values[..., order])


def round_to_three_bits(model: EditedGguf) -> None:
    """This is no mistake, but it costs quality, which a fair check must not take for one."""
    for name, (_, kind) in list(model.tensors.items()):
        if kind.name != "F32":
            values = model.values(name)
            blocks = values.reshape(-1, 32)
            scales = np.abs(blocks).max(axis=1, keepdims=True) / 3 + 1e-12
            model.store(name, (np.round(blocks / scales) * scales).reshape(values.shape))
