"""A model in transformers, in FP32, with the MTP layer that the library does not run."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

# Between the last choice and the next: far more than FP16 inputs move a router's logit, or an indexer's score as a
# share of the best one.
ROUTER_MARGIN, INDEXER_MARGIN = 0.04, 0.005


def runtime_tensors(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stacks single experts and joins the n-gram table's shards, as the library's modules hold them."""
    tensors: dict[str, Tensor] = {}
    groups: dict[str, dict[int, Tensor]] = {}
    for name, value in stored.items():
        value = value.float() if value.is_floating_point() else value
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)\.weight|(.*)\.shard_(\d+)(\.weight)", name):
            stem, index, end = filter(None, found.groups())
            groups.setdefault(stem + end, {})[int(index)] = value
        else:
            tensors[name] = value
    for name, group in groups.items():
        tensors[name] = (torch.stack if ".experts." in name else torch.cat)([group[i] for i in range(len(group))])
    for name in [name for name in tensors if name.endswith(".experts.up_proj")]:
        stem = name.removesuffix("up_proj")
        tensors[f"{stem}gate_up_proj"] = torch.cat([tensors.pop(f"{stem}gate_proj"), tensors.pop(name)], 1)
    return tensors


class Oracle:
    def __init__(self, folder: Path, weights: dict[str, Tensor] | None = None, watch: bool = True) -> None:
        """`weights` take the place of the folder's model.safetensors. With `watch`, it looks out for near ties."""
        stored = runtime_tensors(weights or load_file(folder / "model.safetensors"))
        self.config = AutoConfig.from_pretrained(folder).get_text_config()
        self.config.tie_word_embeddings = json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
        self.streams = getattr(self.config, "hc_count", 0)
        self.model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32).eval()
        own = {k.replace("language_model.", ""): v for k, v in stored.items() if not k.startswith(("mtp", "model.vis"))}
        self.model.load_state_dict({"lm_head.weight": own["model.embed_tokens.weight"]} | own)
        self.weights = {name.removeprefix("mtp."): value for name, value in stored.items() if name.startswith("mtp.")}
        self.draft = self.draft_model() if self.weights else None
        self.near_ties: list[Tensor] = []  # for each router and indexer that ran, whether each row was near a tie
        self.residual = torch.empty(0)
        for root in filter(None, (self.model, self.draft)):
            for name, module in root.named_modules():
                if watch and name.endswith("mlp.gate"):
                    module.register_forward_hook(self.watch_router)
                elif watch and name.endswith(".indexer"):
                    module.register_forward_pre_hook(self.watch_indexer, with_kwargs=True)
                elif name.endswith("hyper_connection_mixer"):
                    module.register_forward_pre_hook(lambda _, inputs: setattr(self, "residual", inputs[0][0]))

    def draft_model(self) -> Any:
        """After its input projection, MTP is a model of one attention layer."""
        config = copy.deepcopy(self.config)
        config.num_hidden_layers = 1
        config.layer_types = [next(kind for kind in config.layer_types if kind != "linear_attention")]
        if self.streams:
            config.ple_layer_ids = []
        draft = type(self.model.model)(config).eval()
        weights = self.weights | {"embed_tokens.weight": self.model.model.embed_tokens.weight}
        draft.load_state_dict({name: weights[name] for name in draft.state_dict()})
        if self.streams:  # The model would start every stream from the same row.
            draft.layers[0].register_forward_pre_hook(lambda _, inputs: (self.residual[None], *inputs[1:]))
        return draft

    def watch_router(self, _module: Any, _inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        best = outputs[0].topk(self.config.num_experts_per_tok + 1).values
        self.near_ties.append(best[:, -2] - best[:, -1] < ROUTER_MARGIN)

    def watch_indexer(self, indexer: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        """The indexer gives no scores, so this computes them again. Only the choice of test tokens depends on it."""
        x = (inputs[0] if inputs else named["hidden_states"])[0]
        cos, sin = (part[0] for part in (inputs[1] if len(inputs) > 1 else named["position_embeddings"]))
        block = self.config.indexer_compress_ratio
        chosen, blocks = self.config.indexer_budget // block, len(x) // block
        if blocks <= chosen or len(cos) != len(x):
            return

        def rotated(heads: Tensor, at: Tensor) -> Tensor:
            a, b = heads[..., : cos.shape[1]].chunk(2, -1)
            turned = torch.cat([a, b], -1) * cos[at, None] + torch.cat([-b, a], -1) * sin[at, None]
            return torch.cat([turned, heads[..., cos.shape[1] :]], -1)

        heads, rows = indexer.index_qk_proj(x).unflatten(-1, (-1, self.config.indexer_head_dim)), torch.arange(len(x))
        means = heads[: blocks * block, -1:].unflatten(0, (blocks, block)).mean(1)
        keys = rotated(indexer.k_layernorm(means), rows[:blocks] * block)[:, 0]
        scores = (rotated(indexer.q_layernorm(heads[:, :-1]), rows) @ keys.T).relu().sum(1)
        best = scores.masked_fill(rows[:blocks] >= (rows[:, None] + 1) // block, -torch.inf).topk(chosen + 1).values
        self.near_ties.append(best[:, -2] - best[:, -1] < INDEXER_MARGIN * best[:, 0])

    def outputs(self, model: Any, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        last = model(**inputs, use_cache=False).last_hidden_state[0]
        return self.residual if self.streams else last, self.model.lm_head(last)

    def target(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The states that MTP takes, and the logits."""
        return self.outputs(self.model.model, input_ids=tokens[None])

    def mtp(self, tokens: Tensor, hidden: Tensor, norms_each_stream: bool = False) -> tuple[Tensor, Tensor]:
        """The same of MTP, for each state and the token after it."""

        def normed(x: Tensor, name: str, groups: int = 1) -> Tensor:
            x = x.unflatten(-1, (groups, -1))
            x = torch.rms_norm(x, x.shape[-1:], eps=self.config.rms_norm_eps).flatten(-2)
            return x * (1 + self.weights[f"pre_fc_norm_{name}.weight"])

        embedded = normed(self.model.model.embed_tokens(tokens), "embedding")
        hidden = normed(hidden, "hidden", self.streams if norms_each_stream else 1)
        if not self.streams:
            joined = torch.cat([embedded, hidden], -1) @ self.weights["fc.weight"].T
            return self.outputs(self.draft, inputs_embeds=joined[None])
        streams = hidden.unflatten(-1, (self.streams, -1)) @ self.weights["fc_hidden.weight"].T
        self.residual = (streams + (embedded @ self.weights["fc_embedding.weight"].T)[:, None]).flatten(-2)
        return self.outputs(self.draft, inputs_embeds=embedded[None])

    def rounds(self, tokens: Tensor, known: int, depth: int, norms_each_stream: bool = False) -> int:
        """The rounds of `depth` greedy MTP drafts that give the tokens after the `known` ones."""
        hidden, count = self.target(tokens)[0], 0
        while known < len(tokens):
            states, limit = hidden[: known - 1], min(known + depth, len(tokens))
            while known < limit:
                state, logits = self.mtp(tokens[1:known], states, norms_each_stream)
                if logits[-1].argmax() != tokens[known]:
                    break
                states, known = torch.cat([states, state[-1:]]), known + 1
            known, count = known + 1, count + 1
        self.near_ties.clear()
        return count
