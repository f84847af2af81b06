"""The made-up models that measure quantised types and stand in for popular downloads."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def expect_drafts(serve, model):
    server = serve(model, "--ctx", "256", "--spec", "mtp", "--draft-tokens", "3")
    body = json.dumps({"prompt": [300, 302], "max_tokens": 48, "temperature": 0}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        server.url + "/v1/completions", body
    ) as reply:
        counts = json.load(reply)["speculation"]
    assert counts["drafted"] / 10 < counts["accepted"] < counts["drafted"]


def test_it_loads_and_writes_varied_words(outrider, tmp_path):
    subprocess.run([sys.executable, TOOLS / "make_nvfp4.py", "tiny-dense", tmp_path], check=True)
    command = [outrider, "run", tmp_path, "--ctx", "256", "-n", "24", "--temperature", "0", "-p", "the the the"]
    reply = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(set(reply.stdout.split() + reply.stderr.split()) & {f"w{i}" for i in range(2048)}) > 10


@pytest.mark.parametrize(
    ("tool", "shape"), [("make_model.py", "tiny-moe"), ("make_model.py", "tiny-dense"), ("make_nvfp4.py", "tiny-dense")]
)
def test_unsloths_layouts_load_and_draft(serve, tmp_path, tool, shape):
    subprocess.run([sys.executable, TOOLS / tool, "--unsloth", shape, tmp_path / "model"], check=True)
    expect_drafts(serve, tmp_path / "model")


@pytest.mark.parametrize("form", ["fp4-local", "gguf"])
def test_flash_next_loads_and_drafts(serve, outrider, tmp_path, tmp_path_factory, form):
    subprocess.run([sys.executable, TOOLS / "make_qwen4.py", form, tmp_path, "--shape", "tiny"], check=True)
    if form == "fp4-local":  # as when the shards lie on another disk
        (tmp_path / "tensors").rename(elsewhere := tmp_path_factory.mktemp("disk") / "tensors")
        (tmp_path / "tensors").symlink_to(elsewhere)
    shown = subprocess.run([outrider, "show", tmp_path], capture_output=True, text=True, check=True).stdout
    assert f"2304 rows of 160 in {'IQ4_NL' if form == 'gguf' else 'NVFP4'}" in shown
    assert "sparse: 64 tokens in blocks of 4" in shown
    expect_drafts(serve, tmp_path)
