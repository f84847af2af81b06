"""Downloads from a hub that fails, into caches that are damaged or have no links."""

import os
import shutil
import time
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import REPO, WEIGHTS, Reply

NAME = "m-Q4_K_M.gguf"
LARGE = WEIGHTS * 60  # past the size up to which every start hashes a file
AT_ONCE = {"Retry-After": "0"}


def fail(hub, part, *replies):
    """Answers the next requests whose path has that part with these replies."""
    left = list(replies)
    hub.intercept = lambda request: left.pop(0) if left and part in request.path else None
    return left


def damage(path):
    """Leaves the size and the time of modification as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def bytes_read_by_pull(user, **variables):
    process = user.start(**variables)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    count = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
    process.communicate()
    assert process.returncode == 0
    return count


@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
def test_each_request_is_tried_again(hub, user, part):
    left = fail(hub, part, *(Reply(status, headers=AT_ONCE) for status in (408, 429, 500, 502, 504)))
    assert user.pull().read_bytes() == WEIGHTS
    assert left == []


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "2"},
        lambda: {"Retry-After": formatdate(time.time() + 3.5, usegmt=True)},
        lambda: {"RateLimit": '"api"; r=0; t=1'},
    ],
)
def test_waits_as_long_as_the_hub_asks(hub, user, headers):
    times = []

    def limit(request):
        times.append(time.monotonic())
        return Reply(429, headers=headers()) if len(times) == 1 else None

    hub.intercept = limit
    user.pull()
    assert times[1] - times[0] >= 2
    assert "(HTTP 429); trying again in" in user.said


def test_gives_up_on_a_hub_that_asks_for_too_long_a_pause(hub, user):
    hub.forced = Reply(429, headers={"Retry-After": "86400"})
    assert "asks for a pause of 86400 s" in user.complaint()
    assert hub.requests == 1


def test_a_hub_that_cannot_be_reached_gets_one_more_try(hub, user):
    hub.close()
    process = user.start()
    assert process.communicate(timeout=60)[1].count("trying again") == 1
    assert process.returncode == 1


def test_a_listing_that_breaks_off_is_asked_for_again(hub, user):
    fail(hub, "/tree/", Reply(200, b"[" * 100, cut_at=10))
    assert user.pull().read_bytes() == WEIGHTS


@pytest.mark.parametrize("reply", [Reply(404), Reply(503, headers=AT_ONCE), Reply(429, headers={"Retry-After": "300"})])
def test_the_cached_model_is_used_when_its_update_fails(hub, user, reply):
    old = user.pull()
    hub.files[NAME] = WEIGHTS[::-1]
    fail(hub, "/resolve/", *[reply] * 10)
    assert user.pull() == old
    assert "using the cached copy" in user.said


def test_the_cached_model_is_used_when_the_hub_drops_it(hub, user):
    old = user.pull(f"{REPO}:Q4_K_M")
    hub.files = {"m-Q8_0.gguf": b"other"}
    assert user.pull(f"{REPO}:Q4_K_M") == old
    assert "has no Q4_K_M file" in user.said


def test_a_model_outlives_the_move_of_its_branch(hub, user):
    old = user.pull(f"{REPO}:Q4_K_M")
    hub.files["README.md"] = b"new"
    huggingface_hub.hf_hub_download(REPO, "README.md", cache_dir=user.cache, endpoint=hub.url, token=False)
    assert user.pull(f"{REPO}:Q4_K_M", HF_HUB_OFFLINE="1") == old
    assert old.parent.name in user.said
    assert "not in the cache" in user.complaint(f"{REPO}@v2", HF_HUB_OFFLINE="1")


def test_another_type_does_not_stand_in_for_a_failed_download(hub, user):
    hub.files["m-Q8_0.gguf"] = b"other"
    user.pull(f"{REPO}:Q8_0")
    fail(hub, "/resolve/", Reply(403))
    assert "HTTP 403" in user.complaint()


@pytest.mark.parametrize("part", ["/", "/resolve/"])
def test_an_expired_token_does_not_block_a_public_model(hub, user, part):
    hub.intercept = lambda request: Reply(401) if request.headers["Authorization"] and part in request.path else None
    assert user.pull(HF_TOKEN="hf_expired").read_bytes() == WEIGHTS
    assert user.said.count("refuses your token") == 1


def test_the_other_variables_of_huggingface_hub(hub, user):
    assert "TRANSFORMERS_OFFLINE is set" in user.complaint(TRANSFORMERS_OFFLINE="1")
    hub.token = "hf_test"
    assert "set HF_TOKEN" in user.complaint(HF_TOKEN="hf_test", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    path = user.pull(
        f"hf://models/{REPO}@main/{NAME}", HUGGING_FACE_HUB_TOKEN="hf_test", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )
    assert (path.read_bytes(), user.said) == (WEIGHTS, "")


@pytest.mark.parametrize("content", [WEIGHTS, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("variables", [{}, {"HF_HUB_DISABLE_SYMLINKS": "1"}])
def test_a_damaged_file_is_refused_offline_and_mended_online(hub, user, content, variables):
    hub.files[NAME] = content
    path = user.pull(**variables)
    damage(path)
    assert f"{NAME} is damaged" in user.complaint(HF_HUB_OFFLINE="1")
    assert f"{NAME} is damaged" in user.complaint(path)
    assert user.pull(**variables).read_bytes() == content
    assert "the cached file is damaged" in user.said


def test_a_large_file_is_read_only_once(hub, user):
    hub.files[NAME] = LARGE
    user.pull()
    assert bytes_read_by_pull(user) < len(LARGE) / 2
    shutil.rmtree(user.cache / "models--owner--model/outrider")  # as another tool, or an older version, leaves it
    assert bytes_read_by_pull(user, HF_HUB_OFFLINE="1") > len(LARGE)
    assert bytes_read_by_pull(user, HF_HUB_OFFLINE="1") < len(LARGE) / 2


@pytest.mark.parametrize("has_links", [True, False])
def test_damage_is_noticed_in_the_cache_of_huggingface_hub(hub, user, monkeypatch, has_links):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", not has_links)
    path = Path(huggingface_hub.snapshot_download(REPO, cache_dir=user.cache, endpoint=hub.url, token=False)) / NAME
    assert path.is_symlink() == has_links
    assert user.pull(HF_HUB_OFFLINE="1") == path
    damage(path)
    assert "is damaged" in user.complaint(HF_HUB_OFFLINE="1")


def test_an_edited_setting_is_told_from_a_damaged_one(hub, user):
    hub.files = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": WEIGHTS}
    folder = user.pull()
    (folder / "config.json").write_text('{"edited": true}')
    assert user.pull(HF_HUB_OFFLINE="1") == folder
    assert "config.json has been changed" in user.said
    (folder / "config.json").write_bytes(bytes(2))
    assert "config.json is damaged" in user.complaint(HF_HUB_OFFLINE="1")


def test_a_cache_without_links_holds_each_file_once(hub, user):
    path = user.pull(HF_HUB_DISABLE_SYMLINKS="1")
    assert not path.is_symlink()
    assert list(user.cache.glob("*/blobs/*")) == []
    assert not huggingface_hub.scan_cache_dir(user.cache).warnings
    hub.files["README.md"] = b"a new commit with the same weights"
    hub.seen.clear()
    assert user.pull(HF_HUB_DISABLE_SYMLINKS="1").read_bytes() == path.read_bytes() == WEIGHTS
    assert hub.seen == []
