"""Stores what transformers computes for the models of tests/model/test_models.h. Needs torch and transformers.

ninja -C build write_test_models && python tests/data/logits/make_fixtures.py build/write_test_models NAME...

For each named model, model.safetensors gets NAME.tokens, NAME.logits at `positions` and, if it has the layer, NAME.mtp:
the MTP layer's state at the same positions. With several streams that is before the last mixer, so there are also
NAME.mtp_logits, and NAME.mtp_deep: the logits from position 220 on, when those rows take MTP's own states. Both have a
twin that ends in `_each`, for which MTP's input norm takes each stream alone. A dense `qwen4` needs transformers 5.26.

`--pocket FOLDER` names the pocket model's BF16 folder, which gives
pocket.tokens and, after each, the likeliest tokens (pocket.best) with their log-probabilities (pocket.logprobs).
The name `pocket` writes ../pocket/folder_cases.json instead. far_cos_sin is RoPE at the end of the model card's YaRN.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Container
from pathlib import Path

import torch
from oracle import Oracle
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

HERE = Path(__file__).parent
PROMPT, LENGTH = 200, 224
POSITIONS = [*range(7, PROMPT, 8), *range(PROMPT, LENGTH)]
BOUNDARIES = [20, 63, 130, 131, 203]  # where a model with an n-gram table gets the token that ends a document
DEEP = 220


def ties(oracle: Oracle, rows: Container[int], first: int = 0) -> list[int]:
    """The positions among `rows` at which the last run made a choice by too little. Its first row is at `first`."""
    found = [first + int(at) for near in oracle.near_ties for at in near.nonzero()]
    oracle.near_ties.clear()
    return [at for at in found if at in rows]


def run(oracle: Oracle, tokens: Tensor) -> tuple[dict[str, Tensor], list[int]]:
    """Gives the results at every position, and the positions whose tokens must be drawn again."""
    hidden, logits = oracle.target(tokens)
    results, near = {"logits": logits}, ties(oracle, range(LENGTH))
    if not oracle.draft:
        return results, near
    for suffix, each in {"": False, "_each": True}.items() if oracle.streams else [("", False)]:
        states, drafts = oracle.mtp(tokens[1:], hidden[:-1], each)
        near += ties(oracle, POSITIONS, 1)
        # The row that takes in token t is at position t.
        results.setdefault("mtp", torch.cat([states[:1] * 0, states]))
        if not oracle.streams:
            break
        results[f"mtp_logits{suffix}"] = torch.cat([drafts[:1] * 0, drafts])
        if near or len(tokens) < LENGTH:
            continue
        inputs, states = hidden[: DEEP - 1], states[: DEEP - 1]
        while len(inputs) < LENGTH - 1:
            inputs = torch.cat([inputs, states[-1:]])
            states, drafts = oracle.mtp(tokens[1 : len(inputs) + 1], inputs, each)
        near += ties(oracle, POSITIONS, 1)
        results[f"mtp_deep{suffix}"] = drafts[DEEP - 1 :]
    return results, near


def fixture(oracle: Oracle) -> dict[str, Tensor]:
    """Draws tokens again until no router and no indexer is near a tie."""
    tokens, length = torch.randint(oracle.config.vocab_size, (LENGTH,)), 16
    boundaries = BOUNDARIES if getattr(oracle.config, "ple_layer_ids", None) else []
    for at in boundaries:
        tokens[at] = oracle.config.eos_token_id
    while True:
        results, near = run(oracle, tokens[:length])
        if near:
            at = max(at for at in range(min(near) + 1) if at not in boundaries)
            tokens[at] = torch.randint(oracle.config.vocab_size, ())
        elif length < LENGTH:
            length = min(length + 16, LENGTH)
        else:
            return {"tokens": tokens} | {k: v[POSITIONS] if len(v) == LENGTH else v for k, v in results.items()}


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
        rounds = oracle.rounds(tokens, prompt.shape[1] + 1, 3)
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
            tensors |= {f"{folder.name}.{name}": value for name, value in fixture(oracle).items()}
    save_file({name: value.float().contiguous() for name, value in tensors.items()}, output)


if __name__ == "__main__":
    main()
