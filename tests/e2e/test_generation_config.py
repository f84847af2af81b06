"""A model's own settings for its replies, from generation_config.json and from a GGUF's keys."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

TOOL = Path(__file__).resolve().parents[2] / "tools/make_nvfp4.py"
PROMPT = "the the the"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    subprocess.run([sys.executable, TOOL, "tiny-dense", path], check=True)
    return path


def run(outrider, model, *flags):
    command = [outrider, "run", model, "--ctx", "64", "--threads", "1", "--raw", "-p", PROMPT, *flags]
    return subprocess.run(command, input="", capture_output=True, text=True, errors="replace")


@pytest.fixture
def word_ids(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return {token[1:]: number for token, number in vocabulary.items() if re.fullmatch(r"Ġw\d+", token)}


@pytest.fixture
def reply(outrider, folder, word_ids):
    """The random model writes one word for each token, since all other tokens are banned."""
    others = [[token] for token in set(range(max(word_ids.values()) + 1000)) - set(word_ids.values())]

    def reply(*flags, bad_words_ids=(), **settings):
        usual = {"do_sample": False, "temperature": 1.0, "max_new_tokens": 8, "top_k": -1}
        usual["bad_words_ids"] = [*others, *bad_words_ids]
        (folder / "generation_config.json").write_text(json.dumps(usual | settings))
        return run(outrider, folder, *flags)

    return reply


def test_sampling(reply):
    def texts(*flags, **settings):
        return {reply("--seed", seed, *flags, **settings).stdout for seed in "12"}

    assert len(texts()) == 1
    assert len(texts("--temperature", "9")) == len(texts(do_sample=True, temperature=9)) == 2
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert len(set(reply(**{penalty: -99}).stdout.split())) == 1


def test_caps(reply):
    capped = reply(max_new_tokens=3)
    prompt_tokens = int(re.search(r"prompt (\d+) tokens", capped.stderr)[1])
    assert (len(capped.stdout.split()), "the model's own cap" in capped.stderr) == (3, True)
    assert reply(max_new_tokens=None, max_length=prompt_tokens + 3).stdout == capped.stdout
    assert len(reply("-n", "5", max_new_tokens=3).stdout.split()) == 5
    assert "the end of the context" in reply("-n", "-1").stderr


def test_rules_about_tokens(reply, word_ids):
    reply = functools.partial(reply, presence_penalty=99)  # so that the words differ
    words = reply().stdout.split()
    first, second, third = (word_ids[word] for word in words[:3])
    assert reply(stop_strings=" " + words[2]).stdout.split() == words[:2]
    assert reply(eos_token_id=third).stdout.split() == words[:2]
    assert len(reply(eos_token_id=third, min_new_tokens=5).stdout.split()) >= 5
    assert words[1] not in reply(suppress_tokens=[second]).stdout.split()
    assert reply(begin_suppress_tokens=[first]).stdout.split()[0] != words[0]
    assert reply(begin_suppress_tokens=[second]).stdout.split() == words
    one, two = reply(bad_words_ids=[[first, second]]).stdout.split()[:2]
    assert (one, two != words[1]) == (words[0], True)
    assert reply(sequence_bias=[[[third], 999.0]]).stdout.split() == [words[2]] * 8
    assert reply(sequence_bias=[[[third], 999.0]], no_repeat_ngram_size=3).stdout.split()[3] != words[2]


def test_what_is_not_applied_is_named(reply):
    log = reply(num_beams=4, typical_p=0.5, eta_cutoff=0.0, length_penalty=1, sequence_bias=[[[1, 2], 1.0]]).stderr
    assert set(re.findall(r"own setting (\w+)", log)) == {"num_beams", "typical_p", "sequence_bias"}
    broken = reply(suppress_tokens="all")
    assert (broken.returncode, "generation_config.json: key suppress_tokens" in broken.stderr) == (1, True)


def test_a_ggufs_keys(outrider, pocket_gguf, tmp_path):
    kind = gguf.GGUFValueType
    keys = {
        "general.sampling.temp": MetadataDetails(kind.FLOAT32, 0.0),
        "general.sampling.mirostat": MetadataDetails(kind.INT32, 2),
        "general.sampling.xtc_probability": MetadataDetails(kind.FLOAT32, 0.0),
        "general.sampling.penalty_repeat": MetadataDetails(kind.FLOAT32, 1.1),
        "general.sampling.penalty_last_n": MetadataDetails(kind.INT32, 64),
        "general.sampling.sequence": MetadataDetails(kind.STRING, "penalties;top_k;temperature"),
    }
    copy_with_new_metadata(gguf.GGUFReader(pocket_gguf), gguf.GGUFWriter(tmp_path / "a.gguf", "qwen35moe"), keys, [])
    log = run(outrider, tmp_path / "a.gguf", "-n", "2").stderr
    assert set(re.findall(r"own setting ([\w.]+)", log)) == {"mirostat", "general.sampling.penalty_last_n"}
    assert "seed" not in log
