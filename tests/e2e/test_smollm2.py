"""A published model, downloaded by its id, through the official OpenAI client."""

import json
import math
import statistics
import subprocess
from pathlib import Path

import openai
import pytest

HERE = Path(__file__).parent
ORACLE = json.loads((HERE / "perplexity.json").read_text())
MODEL = ORACLE["model"]
NO_HUB = ("no complete answer from", "is busy or down", "HF_HUB_OFFLINE is set", "refuses")


@pytest.fixture(scope="module")
def folder(outrider):
    pull = subprocess.run([outrider, "pull", MODEL], capture_output=True, text=True)
    if pull.returncode == 1 and any(reason in pull.stderr for reason in NO_HUB):
        pytest.skip(pull.stderr.splitlines()[-1])
    assert pull.returncode == 0, pull.stderr
    return Path(pull.stdout.strip())


@pytest.fixture(scope="module")
def client(folder, serve):
    return openai.OpenAI(
        base_url=serve(MODEL, "--max-requests", "2", "--threads", "1").url + "/v1", api_key="none", max_retries=0
    )


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **options)


def test_is_served_under_its_id(client):
    assert [model.id for model in client.models.list()] == [MODEL]


def test_answers_sensibly_and_stops(client):
    [choice] = ask(client, "What is the capital of France?", max_tokens=200).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("name", ORACLE["texts"])
def test_perplexity_is_within_one_percent_of_transformers(client, name):
    reply = client.completions.create(
        model=MODEL, prompt=(HERE / name).read_text(), echo=True, logprobs=0, max_tokens=1
    )
    expected = ORACLE["texts"][name]
    assert reply.usage.prompt_tokens == expected["tokens"]
    logprobs = reply.choices[0].logprobs.token_logprobs[1 : expected["tokens"]]
    assert math.exp(-statistics.fmean(logprobs)) == pytest.approx(expected["perplexity"], rel=0.01)


def test_lookup_repeats_a_quoted_file_in_few_rounds(client):
    file = (HERE / "stock.txt").read_text()
    prompt = f"Here is a file:\n\n```python\n{file}```\n\nHere is the same file again:\n\n```python\nimport csv"
    options = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 200}
    plain = client.completions.create(**options, extra_body={"speculation": "never"})
    # What "auto" verifies depends on how busy the machine is.
    drafted = client.completions.create(**options, extra_body={"speculation": "always"})
    assert plain.usage.completion_tokens == 200
    # So small a model skips a few lines, but it must be copying the file rather than looping.
    assert len(set(plain.choices[0].text.splitlines()) & set(file.splitlines())) >= 15
    assert drafted.choices[0].text == plain.choices[0].text
    assert plain.speculation["drafted"] == 0
    assert 0 < drafted.speculation["accepted"] < drafted.speculation["drafted"]
    assert drafted.usage.completion_tokens / drafted.speculation["rounds"] >= 3


def check(outrider, model):
    return subprocess.run([outrider, "check", model, "--threads", "1"], capture_output=True, text=True, timeout=600)


def test_check_passes_it(outrider, folder):
    done = check(outrider, MODEL)
    assert done.returncode == 0, done.stdout
    for subject in "known answers", "same text", "perplexity", "recall", "decoding", "RoPE base":
        assert f"ok    {subject}" in done.stdout


def test_check_finds_a_wrong_rope_base(outrider, folder, tmp_path):
    for file in folder.iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 10_000}))
    done = check(outrider, tmp_path)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "outrider: implausible: RoPE base"), done.stdout
