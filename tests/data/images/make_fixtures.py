"""Stores what transformers computes for the towers of tests/model/test_towers.h. Needs torch and transformers.

ninja -C build write_test_models && python tests/data/images/make_fixtures.py build/write_test_models

The prompt has wide.png, tall.png and large.png among made-up text. For each tower, model.safetensors gets NAME.rows
(every STRIDE-th of the images' embeddings), NAME.tokens (the prompt and a greedy reply) and NAME.logprobs (of each
token at `positions`). NAME.rows.FAULT and NAME.logprobs.FAULT are how far a planted fault moves them.
The name `qwen4` stands for that test model with the small tower, and has no rows.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from make_files import HERE, processor
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

sys.path.append(str(HERE.parent / "logits"))
from oracle import runtime_tensors

STRIDE, REPLY, PLACEHOLDER = 12, 6, 199
MODELS = {tower: f"dense+{tower}" for tower in ("small", "medium", "large")} | {"qwen4": "qwen4+small"}
TEXT_LENGTHS = [5, 3, 9, 4]
MARGIN = 0.1  # between the reply's tokens and the next likeliest


class Oracle:
    def __init__(self, folder: Path) -> None:
        config = AutoConfig.from_pretrained(folder, image_token_id=PLACEHOLDER)
        self.model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        stored = runtime_tensors(load_file(folder / "model.safetensors"))
        own = {name: value for name, value in stored.items() if not name.startswith("mtp")}
        self.model.load_state_dict({"lm_head.weight": own["model.language_model.embed_tokens.weight"]} | own)
        self.tower = self.model.model.visual
        images = [Image.open(HERE / f"{name}.png") for name in ("wide", "tall", "large")]
        self.images = processor()(images=images, return_tensors="pt")
        self.grids = self.images["image_grid_thw"]

    def rows(self) -> Tensor:
        return self.tower(self.images["pixel_values"], grid_thw=self.grids).pooler_output[::STRIDE]

    def faulty_rows(self) -> dict[str, Tensor]:
        rotate, mlp = modeling.apply_rotary_pos_emb_vision, self.tower.blocks[0].mlp

        def swapped(query: Tensor, key: Tensor, *turns: Tensor) -> Any:
            return rotate(query, key, *(turn.roll(turn.shape[-1] // 4, -1) for turn in turns))

        faults: dict[str, Any] = {
            "axes": mock.patch.object(modeling, "apply_rotary_pos_emb_vision", swapped),
            "block_gelu": mock.patch.object(type(mlp.act_fn), "forward", lambda _, x: torch.nn.functional.gelu(x)),
            "merger_gelu": mock.patch.object(self.tower.merger.act_fn, "approximate", "tanh"),
        }
        results = {}
        for name, fault in faults.items():
            with fault:
                results[name] = self.rows()
        return results

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"input_ids": tokens[None], "mm_token_type_ids": (tokens[None] == PLACEHOLDER).int(), **self.images}

    def logprobs(self, tokens: Tensor, **more: Tensor) -> Tensor:
        """Row i is for token i + 1."""
        return self.model(**self.inputs(tokens), **more, use_cache=False).logits[0].log_softmax(-1)

    def faulty_logprobs(self, tokens: Tensor) -> dict[str, Tensor]:
        inputs = self.inputs(tokens)
        right = self.model.model.get_rope_index(tokens[None], inputs["mm_token_type_ids"], self.grids)[0]
        # Either each image takes one position too many, or the reply goes by its cache indices.
        ends = (tokens != PLACEHOLDER) & (tokens.roll(1) == PLACEHOLDER)
        reply = torch.cat([right[..., :-REPLY], torch.arange(len(tokens))[-REPLY:].expand(3, 1, -1)], -1)
        faults = {"axes": right[[0, 2, 1]], "offset": right + ends.cumsum(0), "reply_offset": reply}
        return {name: self.logprobs(tokens, position_ids=positions) for name, positions in faults.items()}

    def conversation(self) -> Tensor:
        """Draws text again until no token of the reply is near a tie."""
        while True:
            parts = [torch.randint(PLACEHOLDER, (length,)) for length in TEXT_LENGTHS]
            for at, grid in enumerate(self.grids):
                parts.insert(2 * at + 1, torch.full((int(grid.prod()) // 4,), PLACEHOLDER))
            inputs = self.inputs(torch.cat(parts))
            options = {"max_new_tokens": REPLY, "output_logits": True, "return_dict_in_generate": True}
            reply = self.model.generate(**inputs, **options, do_sample=False, eos_token_id=None)
            best = torch.cat(reply.logits).topk(2)
            if (best.values[:, 0] - best.values[:, 1]).min() > MARGIN and PLACEHOLDER not in best.indices[:, 0]:
                return reply.sequences[0]

    def fixture(self) -> dict[str, Tensor]:
        tokens, rows = self.conversation(), self.rows()
        positions = torch.tensor([at for at in range(1, len(tokens)) if tokens[at] != PLACEHOLDER or at % 32 == 0])[4:]
        logprobs = self.logprobs(tokens)[positions - 1]
        results = {"tokens": tokens.float(), "positions": positions.float(), "rows": rows, "logprobs": logprobs}
        results |= {f"rows.{name}": (wrong - rows).bfloat16() for name, wrong in self.faulty_rows().items()}
        for name, wrong in self.faulty_logprobs(tokens).items():
            results[f"logprobs.{name}"] = (wrong[positions - 1] - logprobs).bfloat16()
        return results


def main() -> None:
    torch.set_grad_enabled(False)
    tensors: dict[str, Tensor] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in MODELS.items():
            subprocess.run([sys.argv[1], scratch, model], check=True)
            oracle = Oracle(Path(scratch) / model)
            torch.manual_seed(0)
            kept = {k: v for k, v in oracle.fixture().items() if name != "qwen4" or not k.startswith("rows")}
            tensors |= {f"{name}.{key}": value.contiguous() for key, value in kept.items()}
    save_file(tensors, HERE / "model.safetensors")


if __name__ == "__main__":
    main()
