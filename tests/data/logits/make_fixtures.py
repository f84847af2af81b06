"""Stores what transformers computes for the models of tests/model/test_models.h. Needs torch and transformers.

ninja -C build write_test_models && python tests/data/logits/make_fixtures.py build/write_test_models NAME...

For each named model, model.safetensors gets NAME.tokens, NAME.logits at `positions` and, if it has the layer, NAME.mtp:
the MTP layer's state at the same positions. `--pocket FOLDER` names the pocket model's BF16 folder, which gives
pocket.tokens and, after each, the likeliest tokens (pocket.best) with their log-probabilities (pocket.logprobs).
The name `pocket` writes ../pocket/folder_cases.json instead. far_cos_sin is RoPE at the end of the model card's YaRN.
"""

import argparse
import copy
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

HERE = Path(__file__).parent
PROMPT, LENGTH = 200, 224
POSITIONS = [*range(7, PROMPT, 8), *range(PROMPT, LENGTH)]
# Between the last expert chosen and the next: far more than FP16 inputs move a router's logit.
MARGIN = 0.04


class Oracle:
    def __init__(self, folder: Path) -> None:
        stored = {name: value.float() for name, value in load_file(folder / "model.safetensors").items()}
        config = AutoConfig.from_pretrained(folder)
        self.config = config.get_text_config()
        self.config.tie_word_embeddings = config.tie_word_embeddings
        self.model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32).eval()
        own = {k.replace("language_model.", ""): v for k, v in stored.items() if not k.startswith(("mtp", "model.vis"))}
        self.model.load_state_dict({"lm_head.weight": own["model.embed_tokens.weight"]} | own)
        self.mtp = {name.removeprefix("mtp."): value for name, value in stored.items() if name.startswith("mtp.")}
        self.draft = self.draft_model() if self.mtp else None
        self.gaps: list[Tensor] = []
        for root in filter(None, (self.model, self.draft)):
            for name, module in root.named_modules():
                if name.endswith("mlp.gate"):
                    module.register_forward_hook(self.note_gaps)

    def draft_model(self) -> Any:
        """transformers has no MTP, but after its input projection that is a model of one attention layer."""
        config = copy.deepcopy(self.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        draft = type(self.model.model)(config).eval()
        weights = self.mtp | {"embed_tokens.weight": self.model.model.embed_tokens.weight}
        if experts := getattr(config, "num_experts", 0):
            prefix = "layers.0.mlp.experts"
            gate, up, down = (
                torch.stack([weights[f"{prefix}.{e}.{part}_proj.weight"] for e in range(experts)])
                for part in ("gate", "up", "down")
            )
            weights |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
        draft.load_state_dict({name: weights[name] for name in draft.state_dict()})
        return draft

    def note_gaps(self, _module: Any, _inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        best = outputs[0].topk(self.config.num_experts_per_tok + 1).values
        self.gaps.append(best[:, -2] - best[:, -1])

    def mtp_states(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        assert self.draft
        inputs = {"embedding": self.model.model.embed_tokens(tokens), "hidden": hidden}
        normed = [
            torch.rms_norm(x, x.shape[-1:], 1 + self.mtp[f"pre_fc_norm_{name}.weight"], self.config.rms_norm_eps)
            for name, x in inputs.items()
        ]
        joined = torch.cat(normed, -1) @ self.mtp["fc.weight"].T
        return self.draft(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]

    def rounds(self, tokens: Tensor, known: int) -> int:
        """The rounds of three greedy MTP drafts that give the tokens after the `known` ones."""
        hidden, count = self.model.model(tokens[None], use_cache=False).last_hidden_state[0], 0
        while known < len(tokens):
            states, limit = hidden[: known - 1], min(known + 3, len(tokens))
            while known < limit:
                state = self.mtp_states(tokens[1:known], states)[-1:]
                if self.model.lm_head(state).argmax() != tokens[known]:
                    break
                states, known = torch.cat([states, state]), known + 1
            known, count = known + 1, count + 1
        return count

    def run(self, tokens: Tensor) -> dict[str, Tensor]:
        self.gaps.clear()
        hidden = self.model.model(tokens[None], use_cache=False).last_hidden_state[0]
        results = {"logits": self.model.lm_head(hidden)}
        if self.draft:
            states = self.mtp_states(tokens[1:], hidden[:-1])
            results["mtp"] = torch.cat([states[:1] * 0, states])  # the row that takes in token t is at position t
        return results

    def fixture(self) -> dict[str, Tensor]:
        """Draws tokens again until no router is near a tie."""
        tokens = torch.randint(self.config.vocab_size, (LENGTH,))
        while True:
            results = self.run(tokens)
            ties = [int(at) + LENGTH - len(gaps) for gaps in self.gaps for at in (gaps < MARGIN).nonzero()]
            if not ties:
                return {"tokens": tokens} | {name: rows[POSITIONS] for name, rows in results.items()}
            tokens[min(ties)] = torch.randint(self.config.vocab_size, ())


def pocket_fixture(folder: Path) -> dict[str, Tensor]:
    case = json.loads((HERE.parent / "pocket/cases.json").read_text())[0]
    tokens = AutoTokenizer.from_pretrained(folder)(case["prompt"] + case["text"], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    best = model(tokens).logits[0].log_softmax(-1).topk(8)
    return {"tokens": tokens[0], "best": best.indices, "logprobs": best.values}


def write_folder_cases(folder: Path) -> None:
    oracle, tokenizer, lines = Oracle(folder), AutoTokenizer.from_pretrained(folder), []
    ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    for case in json.loads((HERE.parent / "pocket/cases.json").read_text()):
        prompt = tokenizer(case["prompt"], return_tensors="pt").input_ids
        tokens = oracle.model.generate(prompt, do_sample=False, max_new_tokens=96, eos_token_id=ends)[0]
        reply = tokens[prompt.shape[1] :].tolist()
        text = tokenizer.decode([token for token in reply if token not in ends])
        rounds = oracle.rounds(tokens, prompt.shape[1] + 1)
        lines.append(json.dumps(case | {"text": text, "tokens": len(reply), "rounds_at_depth_3": rounds}))
    (HERE.parent / "pocket/folder_cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


def far_cos_sin() -> Tensor:
    config = AutoConfig.from_pretrained(HERE.parent / "configs/Qwen3.5-27B.json").get_text_config()
    config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
    cos, sin = Qwen3_5TextRotaryEmbedding(config)(torch.zeros(1), torch.full((3, 1, 1), 1_009_999))
    return torch.cat([cos[0, 0, :32], sin[0, 0, :32]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("writer", type=Path)
    parser.add_argument("names", nargs="+", help="what is stored for other models is kept")
    parser.add_argument("--pocket", type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    output = HERE / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(output).items()}
    tensors |= {"positions": torch.tensor(POSITIONS), "far_cos_sin": far_cos_sin()}
    if args.pocket:
        tensors |= {f"pocket.{name}": value for name, value in pocket_fixture(args.pocket).items()}
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([args.writer, scratch, *args.names], check=True)
        for folder in sorted(Path(scratch).iterdir()):
            if folder.name == "pocket":
                write_folder_cases(folder)
                continue
            oracle = Oracle(folder)
            torch.manual_seed(0)
            tensors |= {f"{folder.name}.{name}": value for name, value in oracle.fixture().items()}
    save_file({name: value.float().contiguous() for name, value in tensors.items()}, output)


if __name__ == "__main__":
    main()
