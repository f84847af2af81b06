"""`outrider pull` and `list` against hubs on loopback, and its cache against huggingface_hub's."""

import json
import re
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import REPO, WEIGHTS, Reply, as_json

ON_MODELSCOPE = f"modelscope.cn/{REPO}"
SAFETENSORS_NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": WEIGHTS,
    "2.safetensors": WEIGHTS[::-1],
}
NOT_NEEDED = {"README.md": b"#", "consolidated.safetensors": b"x", "onnx/config.json": b"[]", "m-Q4_K_M.gguf": b"y"}


def test_a_mirror_that_lists_only_branches_will_do(hub, user):
    hub.lists_commits = False
    assert user.pull().read_bytes() == WEIGHTS


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def cut_after(count):
    return lambda reply: setattr(reply, "cut_at", count)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_stalled(hub, user):
    """A download that hangs after 100,000 bytes, until the event is set."""
    release = threading.Event()
    hub.tamper, hub.before_cut = cut_after(100_000), lambda: release.wait(60)
    process = user.start()
    wait_until(lambda: user.partial_bytes() == 100_000)
    hub.tamper = lambda reply: None
    return process, release


def test_fetches_only_what_the_model_needs_and_only_once(hub, user):
    hub.files = NOT_NEEDED | SAFETENSORS_NEEDED
    folder = user.pull()
    assert contents(folder) == SAFETENSORS_NEEDED
    assert {seen.path for seen in hub.seen} <= SAFETENSORS_NEEDED.keys()
    assert "downloading 1.safetensors" in user.said
    hub.seen.clear()
    assert user.pull() == folder
    assert (hub.seen, user.said) == ([], "")


def test_a_tag_or_an_address_selects_all_shards(hub, user):
    shards = {"Q8_0/m 8-00001-of-00002.gguf": b"one", "Q8_0/m 8-00002-of-00002.gguf": b"two"}
    hub.files |= shards | {"mmproj-Q8_0.gguf": b"eyes"}
    first = user.pull(f"{REPO}:q8_0")
    assert first.read_bytes() == b"one"
    assert contents(first.parent.parent) == shards | {"mmproj-Q8_0.gguf": b"eyes"}
    assert user.pull(f"{hub.url}/{REPO}/blob/main/Q8_0/m%208-00002-of-00002.gguf") == first


def test_huggingface_hub_reads_our_cache(hub, user):
    hub.files = SAFETENSORS_NEEDED
    folder = user.pull()
    assert Path(huggingface_hub.snapshot_download(REPO, cache_dir=user.cache, local_files_only=True)) == folder
    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert not scan.warnings
    assert [(repo.repo_id, repo.nb_files) for repo in scan.repos] == [(REPO, len(SAFETENSORS_NEEDED))]
    hub.seen.clear()
    huggingface_hub.hf_hub_download(REPO, "1.safetensors", cache_dir=user.cache, endpoint=hub.url, token=False)
    assert hub.seen == []


def test_we_read_the_cache_of_huggingface_hub(hub, user):
    theirs = huggingface_hub.hf_hub_download(REPO, "m-Q4_K_M.gguf", cache_dir=user.cache, endpoint=hub.url, token=False)
    hub.seen.clear()
    assert user.pull(HF_HUB_OFFLINE="1") == Path(theirs)
    hub.files["README.md"] = b"a new commit with the same weights"
    assert user.pull().read_bytes() == WEIGHTS
    assert hub.seen == []


@pytest.mark.parametrize("value", ["~/moved", "$HOME/moved", "${HOME}/moved"])
@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", "."), ("HUGGINGFACE_HUB_CACHE", "."), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_the_cache_can_be_moved(user, variable, below, value):
    assert user.pull(**{variable: value}).is_relative_to(user.home / "moved" / below / "models--owner--model")


def test_works_offline_once_cached(hub, user):
    assert "not in the cache, and HF_HUB_OFFLINE is set" in user.complaint(HF_HUB_OFFLINE="true")
    assert hub.requests == 0
    path = user.pull()
    hub.requests = 0
    assert user.pull(HF_HUB_OFFLINE="1") == path
    assert hub.requests == 0
    hub.forced = Reply(503)
    assert user.pull() == path
    assert "using the cached copy" in user.said
    assert "has no Q8_0 file" in user.complaint(f"{REPO}:Q8_0")


def test_a_silent_hub_does_not_hold_up_a_cached_model(hub, user):
    path = user.pull()
    release = threading.Event()
    hub.forced, hub.before_cut = Reply(200, b"{}", cut_at=0), lambda: release.wait(120)
    assert user.pull(HF_HUB_DOWNLOAD_TIMEOUT="300") == path
    assert "using the cached copy" in user.said
    release.set()


def test_the_token_stays_with_the_hub(hub, user):
    hub.files, hub.token = SAFETENSORS_NEEDED, "hf_test"
    assert "set HF_TOKEN" in user.complaint()
    assert "check your token" in user.complaint(HF_TOKEN="hf_wrong")
    user.pull(HF_TOKEN="hf_test")
    assert {(seen.at_cdn, seen.authorization) for seen in hub.seen} == {(False, "Bearer hf_test"), (True, None)}


def test_reads_a_saved_token(hub, user):
    hub.token = "hf_test"
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_test\r\n")
    assert user.pull().read_bytes() == WEIGHTS


@pytest.mark.parametrize("model", [REPO, ON_MODELSCOPE])
def test_resumes_after_each_dropped_connection(hub, user, model):
    hub.tamper = cut_after(70_000)
    assert user.pull(model).read_bytes() == WEIGHTS
    assert [seen.start for seen in hub.seen] == [0, 70_000, 140_000, 210_000, 280_000]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_killed_download_goes_on(hub, user, honours_ranges):
    process, release = start_stalled(hub, user)
    process.kill()
    process.communicate()
    release.set()
    hub.honours_ranges = honours_ranges
    assert user.pull().read_bytes() == WEIGHTS
    assert [seen.start for seen in hub.seen] == [0, 100_000]
    assert user.partial_bytes() == 0


def test_a_failed_write_loses_nothing(hub, user):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "File too large" in user.complaint(preexec_fn=limit_file_size)
    assert user.pull().read_bytes() == WEIGHTS
    assert hub.seen[-1].start == 50_000


def test_a_file_larger_than_the_disk_is_refused_before_it_starts(hub, user):
    entry = {"Type": "blob", "Path": "m.gguf", "Size": 10**18, "Sha256": "0" * 64}
    hub.forced = as_json({"Data": {"Files": [entry]}})
    assert re.search(r"m\.gguf needs 1000000000000\.0 MB more, and .* MB free", user.complaint(ON_MODELSCOPE))
    assert hub.requests == 1


def test_two_processes_download_once(hub, user):
    first, release = start_stalled(hub, user)
    second = user.start()
    assert "waiting for another process" in second.stderr.readline()
    release.set()
    assert first.communicate(timeout=60)[0] == second.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert [seen.start for seen in hub.seen] == [0, 100_000]


@pytest.mark.parametrize("model", [REPO, ON_MODELSCOPE])
def test_damage_is_never_cached_and_the_last_commit_stays_usable(hub, user, model):
    old = user.pull(model)
    hub.files["m-Q4_K_M.gguf"] = WEIGHTS[::-1]
    hub.tamper = lambda reply: setattr(reply, "body", b"??" + reply.body[2:])
    assert user.pull(model) == old
    assert "using the cached copy: m-Q4_K_M.gguf arrived damaged" in user.said
    assert user.pull(model, HF_HUB_OFFLINE="1") == old
    hub.tamper = lambda reply: None
    assert user.pull(model).read_bytes() == WEIGHTS[::-1]


def test_a_damaged_partial_file_is_fetched_again(hub, user):
    blobs = user.cache / "models--owner--model/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hub.digest('m-Q4_K_M.gguf')}.incomplete").write_bytes(bytes(1000))
    assert user.pull().read_bytes() == WEIGHTS
    assert [seen.start for seen in hub.seen] == [1000, 0]


def test_a_listing_cannot_write_outside_the_cache(hub, user):
    hub.files = {"../../outside.gguf": b"x"}
    assert "has no GGUF file" in user.complaint()
    assert hub.seen == []


@pytest.mark.parametrize(
    ("model", "forced", "expected"),
    [
        ("owner/absent", None, "owner/absent is neither a file here nor a model"),
        (f"{REPO}@v9", None, "has no revision v9"),
        (f"{REPO}:Q2_K", None, "has no Q2_K file; it has m-Q4_K_M"),
        (REPO, Reply(403), "refuses owner/model (HTTP 403)"),
        (REPO, Reply(403, headers={"X-Error-Code": "GatedRepo"}), "is gated"),
        (REPO, Reply(200, b"<html>Log in to this network</html>"), "does not answer like a Hugging Face hub"),
        (REPO, Reply(503, headers={"Retry-After": "0"}), "to try ModelScope, put modelscope.cn/ before the name"),
        ("modelscope.cn/owner/absent", None, "if it is private, set MODELSCOPE_API_TOKEN"),
        (ON_MODELSCOPE, as_json({"Data": {"Files": None}}), "has no files at master"),
        (ON_MODELSCOPE, Reply(200, b"<html>"), "does not answer like a ModelScope hub"),
        ("models/absent.gguf", None, "no such file or folder"),
    ],
)
def test_each_failure_is_one_line(hub, user, model, forced, expected):
    hub.forced = forced
    assert expected in user.complaint(model)


def test_a_local_folder_wins_over_the_hub(hub, user):
    folder = user.home / REPO
    folder.mkdir(parents=True)
    assert "has no GGUF file" in user.complaint()
    for name in ("a-Q8_0.gguf", "mmproj-F16.gguf"):
        (folder / name).touch()
    assert user.pull() == folder / "a-Q8_0.gguf"
    (folder / "a-Q6_K.gguf").touch()
    assert "several models" in user.complaint()
    assert user.pull(f"{REPO}:Q6_K") == folder / "a-Q6_K.gguf"
    assert hub.requests == 0


def test_modelscope_has_a_token_and_a_cache_of_its_own(hub, user):
    hub.files, hub.token = NOT_NEEDED | SAFETENSORS_NEEDED, "ms_test"
    assert "MODELSCOPE_API_TOKEN" in user.complaint(ON_MODELSCOPE, HF_TOKEN="ms_test")
    folder = user.pull(f"https://www.modelscope.cn/models/{REPO}/files", MODELSCOPE_API_TOKEN="ms_test")
    assert contents(folder) == SAFETENSORS_NEEDED
    assert folder.is_relative_to(user.home / ".cache/modelscope/outrider")
    assert {(seen.at_cdn, seen.authorization, seen.cookie) for seen in hub.seen} == {
        (False, "Bearer ms_test", "m_session_id=ms_test"),
        (True, None, None),
    }
    hub.seen.clear()
    assert user.pull(ON_MODELSCOPE, MODELSCOPE_API_TOKEN="ms_test") == folder
    assert hub.seen == []


def test_each_listed_name_leads_to_its_model_offline(hub, user):
    assert user.listed() == []
    assert "no model is downloaded" in user.said
    user.pull()
    first_commit = hub.commit
    hub.files = SAFETENSORS_NEEDED | {
        "Q8_0/m-00001-of-00002.gguf": b"1" * 700,
        "Q8_0/m-00002-of-00002.gguf": b"2" * 800,
    }
    for model in REPO, f"{REPO}:Q8_0", ON_MODELSCOPE:
        user.pull(model)
    hub.requests = 0
    rows = user.listed()
    assert [row[:2] for row in rows] == [
        [REPO, "600.1 kB"],
        [f"{REPO}:Q8_0/m", "1.5 kB"],
        [f"{REPO}@{first_commit}:m-Q4_K_M", "300.0 kB"],
        [ON_MODELSCOPE, "600.1 kB"],
    ]
    for name, _, path in rows:
        assert user.pull(name, HF_HUB_OFFLINE="1") == Path(path)
    assert hub.requests == 0


def test_an_unfinished_download_is_listed_as_such(hub, user):
    process, release = start_stalled(hub, user)
    process.terminate()
    process.communicate()
    release.set()
    assert user.listed() == [[REPO, "100.0 kB", "unfinished; pull it again to resume"]]


def test_a_draft_is_fetched_by_its_name(hub, user, pocket_gguf):
    folder = Path(__file__).parent.parent / "data/drafts/pocket-dflash2"
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    flags = ["--draft", REPO, "--spec", "draft", "--draft-tokens", "7", "--ctx", "256", "--temperature", "0"]
    words = [user.program, "run", pocket_gguf, "-p", "Write a Python function f. Add one.", "-n", "24", *flags]
    done = subprocess.run(words, env=user.environment, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "drafting with dflash2" in done.stderr
