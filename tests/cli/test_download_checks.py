"""What is refused before a download, and what comes with a model."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from gguf_edits import EditedGguf
from mock_hub import REPO, Reply

NAME = "m-Q4_K_M.gguf"
DRAFTS = Path(__file__).parent.parent / "data/drafts"
MAKE_QWEN4 = Path(__file__).parent.parent.parent / "tools/make_qwen4.py"
CONFIG = Path(__file__).parent.parent / "data/configs/Qwen3.5-27B.json"


@pytest.fixture(scope="module")
def pocket(pocket_gguf):
    return EditedGguf.read(pocket_gguf)


@pytest.fixture
def as_bytes(tmp_path_factory):
    return lambda model: model.write(tmp_path_factory.mktemp("gguf") / NAME).read_bytes()


def safetensors(size):
    header = json.dumps({"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode() + b" " * 400_000
    return struct.pack("<Q", len(header)) + header + bytes(size)


def refusal(done):
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr.splitlines()[-1]


def test_a_model_that_passes_is_downloaded_and_runs(hub, user, pocket_gguf):
    hub.files = {NAME: pocket_gguf.read_bytes()}
    (user.home / "tmp").mkdir()
    done = user.run(REPO, TMPDIR=str(user.home / "tmp"))
    assert done.returncode == 0, done.stderr
    assert len(hub.files[NAME]) < hub.bytes_sent(NAME) < len(hub.files[NAME]) + 2**20
    assert list((user.home / "tmp").iterdir()) == []


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_missing_tensor_is_refused_from_a_long_header(hub, user, pocket, as_bytes, honours_ranges):
    model = pocket.copy()
    model.keys = {"general.description": ("x" * 700_000, pocket.keys["general.architecture"][1])} | model.keys
    del model.tensors["blk.2.attn_norm.weight"]
    hub.files, hub.honours_ranges = {NAME: as_bytes(model)}, honours_ranges
    for line in user.complaint(), refusal(user.run(REPO)):
        assert line.startswith(f"outrider: {REPO}/{NAME}: ")
        assert "blk.2.attn_norm.weight" in line
    assert not honours_ranges or hub.bytes_sent(NAME) <= 2 * 2**20
    assert list(user.cache.glob("*/blobs/*")) == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--draft", DRAFTS / "random/dflash"], "this draft is for another model"),
        (["--cache-tokens", "64"], "the cache must hold"),
        (["--device", "cuda"], ""),
    ],
)
def test_flags_and_the_device_are_checked_first(hub, user, pocket_gguf, flags, expected):
    hub.files = {NAME: pocket_gguf.read_bytes()}
    assert expected in refusal(user.run(REPO, *flags, CUDA_VISIBLE_DEVICES=""))
    assert hub.bytes_sent(NAME) < 2**20


def test_a_driver_that_is_too_old_is_named_before_the_download(hub, user, pocket_gguf):
    driver = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; } int cuInit() { return 0; }"
    compiler = ["gcc", "-xc", "-shared", "-fPIC", "-o", user.home / "libcuda.so.1", "-"]
    subprocess.run(compiler, input=driver, text=True, check=True)
    hub.files = {NAME: pocket_gguf.read_bytes()}
    said = refusal(user.run(REPO, "--device", "cuda", LD_LIBRARY_PATH=str(user.home)))
    if "no CUDA support" in said:
        pytest.skip("this build has no CUDA")
    assert "the NVIDIA driver is too old: it is for CUDA 11.4" in said
    assert hub.bytes_sent(NAME) < 2**20

    done = user.run(REPO, LD_LIBRARY_PATH=str(user.home))
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("will run on the CPU: the NVIDIA driver is too old") < done.stderr.index("downloading")


def test_a_folder_that_passes_is_downloaded_and_runs(hub, user, pocket_folder):
    hub.files = {file.name: file.read_bytes() for file in pocket_folder.iterdir()}
    done = user.run(REPO)
    assert done.returncode == 0, done.stderr
    assert "drafting with mtp" in done.stderr


def test_the_hash_constants_of_an_ngram_table_are_fetched_with_the_headers(hub, user, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4")
    subprocess.run([sys.executable, MAKE_QWEN4, "fp4-local", folder, "--shape", "tiny"], check=True)
    hub.files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
    table = next(name for name, content in hub.files.items() if b'layer_multipliers": {' in content)
    start = 8 + struct.unpack_from("<Q", hub.files[table])[0]
    header, padding = hub.files[table][8:start], b" " * 400_000  # so that the first request brings no constant
    hub.files[table] = struct.pack("<Q", len(header + padding)) + header + padding + hub.files[table][start:]
    done = user.run(REPO)
    assert done.returncode == 0, done.stderr
    assert "drafting with mtp" in done.stderr


def test_a_folder_is_refused_from_its_headers(hub, user):
    hub.files = {
        "config.json": CONFIG.read_bytes(),
        "tokenizer.json": b"{}",
        "model.safetensors": safetensors(8_000_000),
    }
    assert refusal(user.run(REPO)).startswith(f"outrider: {REPO}")
    assert 400_000 < hub.bytes_sent("model.safetensors") < 401_000


@pytest.mark.parametrize("side_file", ["adapter_config.json", "hadamard_packing.json", "adapter_model.safetensors"])
def test_side_files_are_seen_before_the_weights(hub, user, side_file):
    hub.files = {"config.json": CONFIG.read_bytes(), "model.safetensors": safetensors(8_000_000), side_file: b"{}"}
    assert side_file in user.complaint()
    assert hub.bytes_sent("model.safetensors") < 2**20


def test_an_update_that_would_be_refused_leaves_the_cached_model(hub, user, pocket, pocket_gguf, as_bytes):
    hub.files = {NAME: pocket_gguf.read_bytes()}
    old = user.pull()
    model = pocket.copy()
    del model.tensors["output_norm.weight"]
    hub.files = {NAME: as_bytes(model)}
    assert user.pull() == old
    assert "output_norm.weight" in user.said


@pytest.mark.parametrize("indexed", [["model.safetensors", "model_mtp.safetensors"], ["model.safetensors"], []])
def test_an_mtp_shard_is_fetched(hub, user, indexed):
    hub.files = {"config.json": b"{}", "model.safetensors": b"trunk", "model_mtp.safetensors": b"block"}
    if indexed:
        hub.files["model.safetensors.index.json"] = json.dumps(
            {"weight_map": {name: name for name in indexed}}
        ).encode()
    assert {file.name: file.read_bytes() for file in user.pull().iterdir()} == hub.files


@pytest.mark.parametrize(
    ("model", "companion"),
    [
        (NAME, "mtp-m-Q8_0.gguf"),
        (NAME, "MTP/mtp-m-BF16.gguf"),
        (f"Q4_K_M/{NAME}", "MTP/mtp-m-Q4_0.gguf"),
        (f"Q4_K_M/{NAME}", "MTP/mtp-m-shared-Q8_0.gguf"),
    ],
)
def test_the_mtp_companion_comes_with_the_model(hub, user, pocket, as_bytes, model, companion):
    hub.files = dict(zip([model, companion], map(as_bytes, pocket.split_mtp()), strict=True))
    hub.files |= {"dflash-m-Q4_K_M.gguf": b"draft", "mmproj-m-Q4_K_M.gguf": b"tower"}
    for variables in {}, {"HF_HUB_OFFLINE": "1"}:
        done = user.run(f"{REPO}:Q4_K_M", "--spec", "mtp", **variables)
        assert done.returncode == 0, done.stderr
        assert "drafting with mtp" in done.stderr
    assert {seen.path for seen in hub.seen} == {model, companion}


def test_the_tower_comes_with_the_model_where_it_is_wanted(hub, user, seeing_pocket):
    tower = seeing_pocket.with_name("mmproj-BF16.gguf").read_bytes()
    hub.files = {f"Q4_K_M/{NAME}": seeing_pocket.read_bytes(), "mmproj-BF16.gguf": tower, "mmproj-F32.gguf": b"larger"}
    assert user.run(REPO).returncode == 0
    assert {seen.path for seen in hub.seen} == {f"Q4_K_M/{NAME}"}
    picture = Path(__file__).parent.parent / "data/images/wide.png"
    for variables in {}, {"HF_HUB_OFFLINE": "1"}:
        done = user.run(REPO, "--image", picture, **variables)
        assert done.returncode == 0 and "the vision tower is from mmproj-BF16.gguf" in done.stderr, done.stderr
    assert {seen.path for seen in hub.seen} == {f"Q4_K_M/{NAME}", "mmproj-BF16.gguf"}


def test_a_model_with_its_own_mtp_needs_no_companion(hub, user, pocket_gguf):
    hub.files = {NAME: pocket_gguf.read_bytes(), "MTP/mtp-m-Q4_0.gguf": b"block"}
    user.pull()
    assert {seen.path for seen in hub.seen} == {NAME}


def test_a_second_whole_model_is_no_companion(hub, user):
    hub.files["m-MTP-Q4_K_M.gguf"] = hub.files[NAME] + b"block"
    assert user.pull().name == NAME
    assert {seen.path for seen in hub.seen} == {NAME}


def test_a_model_does_without_a_companion_that_fails(hub, user):
    hub.files["mtp-m-Q8_0.gguf"] = b"block"
    hub.intercept = lambda request: Reply(403) if "mtp-" in request.path else None
    path = user.pull()
    assert "going on without the MTP weights" in user.said
    hub.intercept = lambda request: None
    assert (user.pull().parent / "mtp-m-Q8_0.gguf").read_bytes() == b"block"
    assert path.exists()
