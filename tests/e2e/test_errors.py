"""Whatever stops the program gives one line and a status, never a crash."""

import json
import socket
import struct
import subprocess
import urllib.error
import urllib.request

import pytest


@pytest.fixture
def complaint(outrider):
    def run(*words, status=1):
        done = subprocess.run([outrider, *map(str, words)], input="Hi", capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        [line] = done.stderr.splitlines()
        assert line.startswith("outrider: ")
        return line

    return run


@pytest.fixture
def changed(pocket_gguf, tmp_path):
    def save(change, name="changed.gguf"):
        (tmp_path / name).write_bytes(change(pocket_gguf.read_bytes()))
        return tmp_path / name

    return save


def with_embedding_type(number):
    def change(data):
        at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 2 * 8
        return data[:at] + struct.pack("<I", number) + data[at + 4 :]

    return change


def as_first_of_two_shards(data):
    count = struct.unpack_from("<Q", data, 16)[0]
    entry = struct.pack("<Q", 11) + b"split.count" + struct.pack("<IH", 2, 2)
    entry += struct.pack("<Q", 8) + b"split.no" + struct.pack("<IH", 2, 0)
    # A filler entry brings the addition to 96 bytes, which keeps the tensors aligned.
    filler = 96 - len(entry) - 13
    entry += struct.pack("<Q", filler) + b"x" * filler + struct.pack("<IB", 0, 0)
    return data[:16] + struct.pack("<Q", count + 3) + entry + data[24:]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: data[:-1000], "truncated"),
        (lambda data: b"<!DOCTYPE html>" + data, "GGUF"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "corrupt"),
        (with_embedding_type(15), "Q8_K"),
        (with_embedding_type(999), "999"),
        (lambda data: data.replace(b"qwen35moe", b"mystery99"), "mystery99"),
    ],
)
def test_a_bad_file(complaint, changed, change, expected):
    line = complaint("run", changed(change))
    assert "changed.gguf" in line
    assert expected in line


def test_a_missing_gguf_shard(complaint, changed):
    assert "m-00002-of-00002.gguf" in complaint("run", changed(as_first_of_two_shards, "m-00001-of-00002.gguf"))


def test_a_missing_safetensors_shard(complaint, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "gone.safetensors"}}))
    assert "gone.safetensors" in complaint("run", tmp_path)


def test_a_malformed_config(complaint, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": ')
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", 2) + b"{}")
    assert "config.json" in complaint("run", tmp_path)


def test_a_model_too_large_for_memory(complaint, pocket_gguf):
    line = complaint("serve", pocket_gguf, "--port", 0, "--device", "cpu", "--cache-tokens", 2**30)
    assert "GiB" in line
    assert "has only" in line


def test_a_taken_port(complaint, pocket_gguf):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = complaint("serve", pocket_gguf, "--port", port)
    assert str(port) in line
    assert "in use" in line


def test_a_mistyped_flag(complaint, pocket_gguf):
    assert "did you mean --threads?" in complaint("run", pocket_gguf, "--thread", 2, status=2)


def test_a_name_with_a_line_break(complaint):
    assert "no such file" in complaint("run", "two\nlines")


def test_malformed_json_leaves_the_server_running(serve, pocket_gguf):
    server = serve(pocket_gguf, "--ctx", "256")
    request = urllib.request.Request(
        server.url + "/v1/chat/completions", b'{"messages": [', {"Content-Type": "application/json"}
    )
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(request)
    assert refused.value.code == 400
    [line] = json.load(refused.value)["error"]["message"].splitlines()
    assert "JSON" in line
    assert urllib.request.urlopen(server.url + "/health").status == 200
    assert server.stop() == 0
