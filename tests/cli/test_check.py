"""`outrider check` on the pocket model, as it is and with the mistakes that converters make."""

import re
import subprocess
from pathlib import Path

import planted_faults
import pytest
from gguf_edits import EditedGguf

DRAFTS = Path(__file__).parent.parent / "data/drafts"


@pytest.fixture(scope="module")
def pocket(pocket_gguf):
    return EditedGguf.read(pocket_gguf)


class Report:
    def __init__(self, outrider, model, *flags):
        words = [outrider, "check", model, "--threads", "1", *flags]
        done = subprocess.run(words, capture_output=True, text=True, timeout=600)
        self.status, self.text = done.returncode, done.stdout + done.stderr
        self.rows = {line[6:23].strip(): (line[:6].strip(), line[23:]) for line in done.stdout.splitlines()[:-1]}

    def subjects(self, verdict):
        return {subject for subject, row in self.rows.items() if row[0] == verdict}

    def numbers(self, subject):
        return [float(number) for number in re.findall(r"\d+\.?\d*", self.rows[subject][1])]


def test_the_pocket_model_passes(outrider, pocket_gguf):
    report = Report(outrider, pocket_gguf, "--draft", DRAFTS / "pocket-dflash2", "--against", pocket_gguf)
    assert report.status == 0, report.text
    assert report.subjects("ok") >= {
        *("tool call", "mtp drafts", "dflash2 drafts", "same text", "norms"),
        *("perplexity", "recall", "decoding", "value heads", "RoPE base"),
    }
    assert report.rows["GPU against CPU"][0] == "ok" or "runs on the CPU" in report.rows["GPU against CPU"][1]
    for drafter in "mtp", "dflash2", "lookup":
        *_, accepted, drafted = report.numbers(f"{drafter} drafts")
        assert 0 < accepted < drafted
    assert report.numbers("against")[:4] == [0, 0, 0, 100]


@pytest.mark.parametrize(
    ("plant", "subject", "is_alone"),
    [
        (planted_faults.value_heads_in_the_wrong_order, "value heads", True),
        (planted_faults.norms_without_their_one, "norms", False),
        (lambda model: model.set("rope.freq_base", 1e4), "RoPE base", True),
        (lambda model: model.set("rope.freq_base", 1e8), "RoPE base", True),
        (planted_faults.another_models_mtp, "mtp drafts", True),
    ],
)
def test_each_planted_fault_fails(outrider, pocket, tmp_path, plant, subject, is_alone):
    model = pocket.copy()
    plant(model)
    report = Report(outrider, model.write(tmp_path / "faulty.gguf"))
    assert report.status == 1, report.text
    assert subject in report.subjects("FAIL"), report.text
    assert not is_alone or report.subjects("FAIL") == {subject}, report.text


def test_a_coarse_quantisation_passes_and_its_divergence_is_given(outrider, pocket, pocket_gguf, tmp_path):
    model = pocket.copy()
    planted_faults.round_to_three_bits(model)
    report = Report(outrider, model.write(tmp_path / "coarse.gguf"), "--against", pocket_gguf)
    assert report.status == 0, report.text
    assert 0.01 < report.numbers("against")[0] < 1


def test_the_divergence_of_a_quantised_cache_is_given(outrider, pocket_gguf):
    report = Report(outrider, pocket_gguf, "--kv-type", "q4_0")
    assert report.status == 0, report.text
    assert 0 < report.numbers("KV cache")[0] < 0.1


def test_another_tokenizer_is_refused(outrider, pocket, pocket_gguf, tmp_path):
    model = pocket.copy()
    merges, types = model.keys["tokenizer.ggml.merges"]
    model.keys["tokenizer.ggml.merges"] = merges[:100], types
    report = Report(outrider, pocket_gguf, "--against", model.write(tmp_path / "other.gguf"))
    assert report.status == 1
    assert "has another tokenizer" in report.text
