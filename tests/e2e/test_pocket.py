"""The trained hybrid with an MTP layer, through the official OpenAI client, on both devices."""

import json
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
CASES = json.loads((ROOT / "tests/data/pocket/cases.json").read_text())
FOLDER_CASES = json.loads((ROOT / "tests/data/pocket/folder_cases.json").read_text())


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def connect(request, serve):
    if request.param == "cuda":
        request.getfixturevalue("gpu")

    def connect(model, *flags):
        server = serve(model, "--device", request.param, "--ctx", "1024", "--max-requests", "2", *flags)
        return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)

    return connect


def test_the_gguf_reasons_and_then_edits_code(connect, pocket_gguf):
    case = CASES[0]
    question = case["prompt"].removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]
    reasoning, answer = case["text"].split("\n</think>\n\n")
    messages = [{"role": "user", "content": question}]
    reply = connect(pocket_gguf).chat.completions.create(model="pocket", messages=messages, temperature=0)
    assert reply.usage.prompt_tokens == case["prompt_tokens"]
    assert reply.choices[0].message.reasoning_content.strip() == reasoning
    assert reply.choices[0].message.content == answer
    assert reply.speculation["accepted"] > 0


def test_the_safetensors_give_the_texts_and_rounds_of_transformers(connect, pocket_folder):
    client = connect(pocket_folder, "--spec", "mtp", "--draft-tokens", "3")
    replies = [
        client.completions.create(model="pocket", prompt=case["prompt"], temperature=0, max_tokens=96)
        for case in FOLDER_CASES
    ]
    assert sum(reply.choices[0].text == case["text"] for reply, case in zip(replies, FOLDER_CASES, strict=True)) >= 13
    total = {name: sum(reply.speculation[name] for reply in replies) for name in ("rounds", "drafted", "accepted")}
    assert total["rounds"] == pytest.approx(sum(case["rounds_at_depth_3"] for case in FOLDER_CASES), rel=0.03)
    assert 0 < total["accepted"] < total["drafted"]
