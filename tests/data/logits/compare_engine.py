"""Compares the engine's log-probabilities with transformers' in FP32, at the real widths of Qwen3.8-Flash-Next.

tools/make_qwen4.py fp4-local FOLDER --random --layers 4 --experts 64 --vocab 8192 --head-rows 5000
python tests/data/logits/compare_engine.py build/outrider FOLDER --device cuda

The prompt is longer than the indexer's budget and than a prefill chunk. Rounding changes a router's or the indexer's
last choice in some rows, so the median row is judged. As a control, transformers then attends densely, which must be
far off. Other arguments go to `outrider serve`. Needs torch and transformers, which use a GPU if they find one.
"""

import argparse
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

import torch
from oracle import Oracle
from safetensors.torch import load_file
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[3] / "tools"))
from make_model import FIRST_WORD, vocabulary
from serving import serving

GENERATED = 48
TOLERANCE = 0.02  # of the logits' deviation. Quantised experts take 8-bit inputs, which alone make about 0.005.


def expanded(fixed: Tensor, exceptions: Tensor) -> Tensor:
    nibbles = fixed[:, 16:].reshape(16 * len(fixed), -1)
    scales = fixed[:, :16].reshape(-1, 1) + torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1)
    words = exceptions.view(torch.int32).long()
    scales.view(-1)[words & 0xFFFFFF] = (words >> 24).to(torch.uint8)
    return scales.view(torch.float8_e4m3fn)


def dequantised(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
    weights = {}
    for name, value in stored.items():
        if "_scale" in name or name.startswith(("mtp.", "model.visual.")):
            continue
        scales = stored.get(f"{name}_scale")
        if value.dtype == torch.uint8:
            if scales is None:
                scales = expanded(*(stored[f"{name}_scale.nvfp4_csf_{part}"] for part in ("fixed", "exceptions")))
            factor = stored[f"{name.split('.shard_')[0].removesuffix('.weight')}.weight_scale_2"]
            codes = torch.stack([value & 15, value >> 4], -1).flatten(1).long()
            value = e2m1[codes] * scales.float().repeat_interleave(16, 1) * factor
        elif scales is not None:
            value = value.float() * torch.exp2(scales.float() - 127).repeat_interleave(32, 1)
        weights[name] = value
    return weights


def engine_scores(port: int, prompt: list[int]) -> dict[str, Any]:
    body = {"prompt": prompt, "max_tokens": GENERATED, "temperature": 0, "echo": True, "logprobs": 20}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), timeout=600) as reply:
        return json.load(reply)["choices"][0]["logprobs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outrider", type=Path)
    parser.add_argument("folder", type=Path)
    args, flags = parser.parse_known_args()
    config = json.loads((args.folder / "config.json").read_text())["text_config"]
    budget, size = config["indexer_budget"], config["vocab_size"]
    torch.manual_seed(0)
    prompt = torch.randint(FIRST_WORD, size - 8, (2 * budget + 104,)).tolist()
    prompt[budget // 2] = prompt[budget + 31] = config["eos_token_id"]
    with serving(args.outrider, [str(args.folder), "--ctx", str(len(prompt) + 64), "--no-images", *flags]) as port:
        scores = engine_scores(port, prompt)
    ids = {text.replace("\u0120", " "): index for index, text in enumerate(vocabulary(size)[0])}
    tokens = prompt + [ids[text] for text in scores["tokens"][len(prompt) :]]
    best = [list(row.items())[:20] for row in scores["top_logprobs"][1:]]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    stored = {k: v for file in args.folder.rglob("*.safetensors") for k, v in load_file(file, device).items()}
    oracle = Oracle(args.folder, dequantised(stored), watch=False)
    chosen = torch.tensor([[ids[text] for text, _ in row] for row in best])
    actual = torch.tensor([[value for _, value in row] for row in best])

    def errors() -> Tensor:
        logits = oracle.target(torch.tensor(tokens[:-1]))[1]
        return (logits.log_softmax(-1).gather(1, chosen) - actual).square().mean(1).sqrt() / logits.std(1)

    sparse = errors()
    for layer in oracle.model.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.indexer.forward = lambda _x, _angles, mask, *_, **__: mask
    dense, last = errors(), len(prompt) - 1
    parts = {"within the budget": sparse[:budget], "beyond it": sparse[budget:last], "decoded": sparse[last:]}
    for name, rows in (parts | {"control": dense[budget:]}).items():
        median, most, worst = rows.quantile(torch.tensor([0.5, 0.9, 1])).tolist()
        print(f"{name:18}{len(rows):5} rows: median {median:.2e}, 90% {most:.2e}, worst {worst:.2e}")
    if max(float(rows.median()) for rows in parts.values()) > TOLERANCE or dense[budget:].median() < 2 * TOLERANCE:
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
