"""Writes random/: a tiny target, random drafts of each kind and layout, and the blocks that their authors' code gives.

Needs torch, transformers 5.17, gguf, dflash 0.1.0, speculators 0.9.0 and specforge 0.2.0, and a clone of
github.com/deepseek-ai/DeepSpec (commit afdfa7c) on PYTHONPATH.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dflash.model
import gguf
import reference
import torch
from deepspec.eval.dspark import draft_ops
from deepspec.modeling.dspark.qwen3 import Qwen3DSparkModel
from deepspec.modeling.dspark.qwen3.config import build_draft_config
from deepspec.utils.config import ConfigNode
from safetensors.torch import load_file, save_file
from specforge.modeling.draft.dspark import DSparkDraftModel
from torch import Tensor
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, Qwen3Config

FOLDER = Path(__file__).parent / "random"
VOCABULARY, WIDTH, MASK, TAPS = 200, 64, 199, [0, 2]
ANCHORS = [5, 60, 150]  # within the window, across a page's end, and where the window leaves a whole page out
SLIDING, FULL = "sliding_attention", "full_attention"
GGUF_NAMES = {
    "layers.": "blk.",
    "hidden_norm": "enc.output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "attention_conv.": "attn_conv_",
    "mlp_conv.": "ffn_conv_",
    "base_kernel": "base",
    "kernel_projection": "proj",
    "candidate_selector.": "selector_",
    "_codebook": "",
    "hidden_projection": "hidden",
    "markov_head.": "",
    "confidence_head.proj": "conf_proj",
    "lm_head": "output",
}


def backbone(heads: int, head_size: int, *layers: str) -> dict[str, Any]:
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 32,
        "num_hidden_layers": len(layers),
        "num_attention_heads": heads,
        "num_key_value_heads": 2 if heads == 4 else 1,
        "head_dim": head_size,
        "layer_types": list(layers),
        "sliding_window": 40,
    }


def z_lab_config(kind: str, layers: dict[str, Any], own: dict[str, Any], **outer: Any) -> Qwen3Config:
    own |= {"target_layer_ids": TAPS, "mask_token_id": MASK}
    outer |= {"architectures": [kind], "num_target_layers": 4, "use_sliding_window": SLIDING in layers["layer_types"]}
    return Qwen3Config(**layers, **outer, dflash_config=own, attn_implementation="sdpa")


def randomised(model: Any) -> Any:
    """Large enough for every part to matter, and exact in BF16."""
    for name, value in model.named_parameters():
        if value.dim() == 1 and not name.endswith("bias"):
            value.copy_(1 + 0.3 * torch.randn_like(value))
        else:
            is_table = any(part in name for part in ("embed", "base_kernel", "codebook", "markov_w1"))
            value.copy_(torch.randn_like(value) * (0.6 if is_table else value.shape[-1] ** -0.5))
        value.copy_(value.bfloat16())
    return model.eval()


def block_input(draft: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The anchor with its masks, and the positions up to the block's end."""
    block = torch.tensor([[tokens[-1], *[MASK] * (draft.block_size - 1)]])
    return block, torch.arange(len(tokens) - 1 + draft.block_size)[None]


def block_states(draft: Any, target: Any, taps: Tensor, tokens: Tensor) -> Tensor:
    block, positions = block_input(draft, tokens)
    return draft(positions, noise_embedding=target.model.embed_tokens(block), target_hidden=taps[None])


def propose_z_lab(draft: Any, target: Any, taps: Tensor, tokens: Tensor) -> reference.Block:
    states = block_states(draft, target, taps, tokens)[:, 1:]
    logits = draft.compute_logits(states, target.lm_head)[0]
    if not hasattr(draft, "propose"):
        return reference.Block(logits, logits.argmax(-1).tolist(), logits.softmax(-1).amax(-1).tolist())
    path = draft.propose(states, tokens[-1:], target.lm_head, 0.0)[0][0]
    # The package gives the shares only when it samples, so each row is asked again after the path's own token.
    shares = draft.propose(states.transpose(0, 1), torch.cat([tokens[-1:], path[:-1]]), target.lm_head, 1.0)[2]
    return reference.Block(logits, path.tolist(), shares[:, 0].amax(-1).tolist())


def propose_specforge(draft: Any, target: Any, taps: Tensor, tokens: Tensor) -> reference.Block:
    states = block_states(draft, target, taps, tokens)
    logits = target.lm_head(states)
    path, _ = draft.markov_head.sample_block_tokens(logits, first_prev_token_ids=tokens[-1:], hidden_states=states)
    confidence = draft.predict_confidence(states, prev_token_ids=torch.cat([tokens[None, -1:], path[:, :-1]], 1))
    return reference.Block(logits[0], path[0].tolist(), confidence[0].sigmoid().tolist())


def propose_deepspec(draft: Any, taps: Tensor, tokens: Tensor) -> reference.Block:
    block, positions = block_input(draft, tokens)
    states = draft_ops.forward_dspark_draft_block(
        draft,
        draft_input_ids=block,
        position_ids=positions,
        past_key_values_draft=DynamicCache(),
        target_hidden_states=taps[None],
        start=len(taps),
        block_size=draft.block_size,
    )
    proposal = draft_ops.build_dspark_proposal(
        draft,
        draft_input_ids=block,
        block_hidden=states,
        block_size=draft.block_size,
        temperature=0,
        confidence_threshold=0,
    )
    logits, rated = draft.compute_logits(states)[0], proposal.confidence_logits
    confidences = logits.softmax(-1).amax(-1) if rated is None else rated[0].sigmoid()
    return reference.Block(logits, proposal.verify_input_ids[0, 1:].tolist(), confidences.tolist())


def deepspec_draft(target: Any, **settings: Any) -> Any:
    settings |= {"num_draft_layers": 1, "target_layer_ids": TAPS, "mask_token_id": MASK, "block_size": 7}
    config = build_draft_config(Qwen3Config(**backbone(1, 64, *[FULL] * 4)), ConfigNode(settings, num_anchors=1))
    config._attn_implementation = "sdpa"
    draft = randomised(Qwen3DSparkModel(config))
    draft.initialize_embeddings_and_head(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
    return draft


def speculators_draft(kind: str, target: Any, layers: dict[str, Any], head_rows: int, **settings: Any) -> Any:
    settings |= {"aux_hidden_state_layer_ids": [tap + 1 for tap in TAPS], "mask_token_id": MASK, "block_size": 8}
    draft = randomised(reference.build(kind, layers, draft_vocab_size=head_rows, **settings))
    draft.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    if draft.use_draft_vocab:
        tokens = torch.randperm(VOCABULARY)[:head_rows].sort().values
        draft.d2t.copy_(tokens - torch.arange(head_rows))
        draft.t2d[tokens] = True
    else:
        draft.lm_head.weight.copy_(target.lm_head.weight)
    return draft


def write_gguf(name: str, matrix_type: gguf.GGMLQuantizationType) -> None:
    """With the keys and names that llama.cpp's converter gives."""
    config = json.loads((FOLDER / name / "config.json").read_text())
    config |= config.get("transformer_layer_config", {}) | config.get("dflash_config", {})
    writer, rope = gguf.GGUFWriter(FOLDER / f"{name}.gguf", "dflash"), config["rope_parameters"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_mask_token_id(MASK)
    writer.add_array("dflash.target_layers", [tap + 1 for tap in TAPS])
    for key in ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
        if key in config:
            writer.add_uint32(f"dflash.{key}", config[key])
    if SLIDING in config["layer_types"]:
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern([kind == SLIDING for kind in config["layer_types"]])
    if "is_causal" in config:
        writer.add_causal_attention(config["is_causal"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    for key, value in load_file(FOLDER / name / "model.safetensors").items():
        for old, new in GGUF_NAMES.items():
            key = key.replace(old, new)
        if key == "d2t":
            writer.add_tensor(key, (value + torch.arange(len(value))).numpy())
        elif key != "t2d":
            stored = matrix_type if value.dim() == 2 else gguf.GGMLQuantizationType.F32
            data = gguf.quantize(value.float().numpy(), stored)
            writer.add_tensor("output_norm.weight" if key == "norm.weight" else key, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def make_drafts(target: Any) -> dict[str, tuple[Any, Callable[[Tensor, Tensor], reference.Block]]]:
    selector = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16, "selector_top_k": 16}
    markov = {"markov_rank": 24, "enable_confidence_head": True, "confidence_head_with_markov": True}
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
    first = z_lab_config("DFlashDraftModel", backbone(2, 64, SLIDING, FULL), {"block_size": 16})
    second = z_lab_config("DFlash2DraftModel", backbone(4, 64, SLIDING), selector, block_size=8, is_causal=False)
    third = z_lab_config("DSparkDraftModel", backbone(5, 64, FULL), markov, block_size=7, rope_parameters=yarn)
    drafts: dict[str, tuple[Any, Callable[[Tensor, Tensor], reference.Block]]] = {}
    for name, model, propose in (
        ("dflash", dflash.model.DFlashDraftModel(first), propose_z_lab),
        ("dflash2", dflash.model.DFlash2DraftModel(second), propose_z_lab),
        ("dspark", DSparkDraftModel(third), propose_specforge),
    ):
        drafts[name] = randomised(model), partial(propose, model, target)
    wider = selector | {"conv_kernel_size": 3, "conv_group_size": 8}
    for kind, layers, head_rows, settings in (
        ("dspark", backbone(2, 128, SLIDING), 96, markov),
        ("dflash2", backbone(1, 256, SLIDING), VOCABULARY, wider),
    ):
        model = speculators_draft(kind, target, layers, head_rows, **settings)
        drafts[f"speculators-{kind}"] = model, partial(reference.propose, model)
    for kind, model in (
        ("dspark", deepspec_draft(target, **markov, markov_head_type="vanilla", confidence_head_alpha=1)),
        ("dflash", deepspec_draft(target, markov_rank=0, confidence_head_alpha=0)),
    ):
        drafts[f"deepspec-{kind}"] = model, partial(propose_deepspec, model)
    return drafts


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    shape = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 1}
    target = randomised(LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape)))
    tokens = torch.randint(MASK, (ANCHORS[-1] + 1,))
    states = target(tokens[None], output_hidden_states=True).hidden_states
    taps = dflash.model.extract_context_feature(states, TAPS)[0]
    expected = {"text": tokens.float()}
    for name, (draft, propose) in make_drafts(target).items():
        for anchor in ANCHORS:
            block = propose(taps[:anchor], tokens[: anchor + 1])
            expected[f"{name}.{anchor}.logits"] = block.logits.half()
            expected[f"{name}.{anchor}.tokens"] = torch.tensor(block.tokens).float()
            expected[f"{name}.{anchor}.confidences"] = torch.tensor(block.confidences)
        draft.bfloat16().save_pretrained(FOLDER / name)
    target.bfloat16().save_pretrained(FOLDER / "target")
    save_file(expected, FOLDER / "model.safetensors")
    for unread in [*FOLDER.glob("*/*.py"), *FOLDER.glob("*/generation_config.json")]:
        unread.unlink()
    write_gguf("dflash", gguf.GGMLQuantizationType.Q8_0)
    for name in ("dflash2", "dspark", "speculators-dspark"):
        write_gguf(name, gguf.GGMLQuantizationType.BF16)


if __name__ == "__main__":
    main()
