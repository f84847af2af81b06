"""Writes qwen4/cases.json: transformers' greedy texts for that model, and the rounds that a reference MTP loop needs.

`rounds_each_stream` is for the other reading of MTP's input norm. Needs transformers 5.27, whose indexer is batched.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer
from torch import Tensor

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "logits"))
from oracle import Oracle  # noqa: E402

MAX_TOKENS = 96


def stable_topk(values: Tensor, k: int, dim: int = -1, **_: Any) -> Any:
    """transformers leaves ties undefined, and a trained indexer scores many blocks zero. The lower index wins here."""
    return torch.return_types.topk(
        [part.narrow(dim, 0, k) for part in values.sort(dim=dim, descending=True, stable=True)]
    )


def make_case(oracle: Oracle, tokenizer: Tokenizer, prompt: str) -> dict[str, Any]:
    ends = json.loads((HERE / "folder/generation_config.json").read_text())["eos_token_id"]
    start = torch.tensor([tokenizer.encode(prompt).ids])
    tokens = oracle.model.generate(start, do_sample=False, max_new_tokens=MAX_TOKENS, eos_token_id=ends)[0]
    known, reply = start.shape[1] + 1, tokens[start.shape[1] :].tolist()
    return {
        "prompt": prompt,
        "prompt_tokens": start.shape[1],
        "text": tokenizer.decode([token for token in reply if token not in ends], skip_special_tokens=False),
        "tokens": len(reply),
        "rounds_at_depth_3": oracle.rounds(tokens, known, 3),
        "rounds_at_depth_7": oracle.rounds(tokens, known, 7),
        "rounds_each_stream": [oracle.rounds(tokens, known, depth, norms_each_stream=True) for depth in (3, 7)],
    }


def main() -> None:
    torch.set_grad_enabled(False)
    oracle, tokenizer = Oracle(HERE / "qwen4", watch=False), Tokenizer.from_file(str(HERE / "folder/tokenizer.json"))
    prompts = [case["prompt"] for case in json.loads((HERE / "cases.json").read_text())]
    with mock.patch.object(Tensor, "topk", stable_topk), mock.patch.object(torch, "topk", stable_topk):
        lines = [json.dumps(make_case(oracle, tokenizer, prompt)) for prompt in prompts]
    (HERE / "qwen4/cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
