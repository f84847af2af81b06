"""`outrider rm`, on caches that Outrider and huggingface_hub have filled from a hub on loopback."""

import fcntl
import subprocess

import huggingface_hub
import pytest
from mock_hub import REPO, WEIGHTS

OTHER = WEIGHTS[::-1]


def call(user, *words):
    done = subprocess.run([user.program, *words], env=user.environment, cwd=user.home, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def contents(user):
    return [file.read_bytes() for file in user.cache.glob("models--*/**/*") if file.is_file()]


@pytest.mark.parametrize("variables", [{}, {"HF_HUB_DISABLE_SYMLINKS": "1"}], ids=["links", "no links"])
def test_one_model_goes_and_the_other_stays(user, hub, variables):
    hub.files |= {"m-Q8_0.gguf": OTHER}
    user.pull(f"{REPO}:Q4_K_M", **variables)
    kept = user.pull(f"{REPO}:Q8_0", **variables)
    asked = hub.requests
    status, said = call(user, "rm", REPO)
    assert (status, "m-Q4_K_M" in said, "m-Q8_0" in said) == (1, True, True)
    assert call(user, "rm", f"{REPO}:Q5_K_M")[0] == call(user, "rm", f"{REPO}@dev:Q4_K_M")[0] == 1

    assert call(user, "rm", f"{REPO}:Q4_K_M") == (0, f"removed {REPO}:m-Q4_K_M, which freed 300.0 kB\n")
    assert WEIGHTS not in contents(user)
    assert kept.read_bytes() == OTHER
    assert not huggingface_hub.scan_cache_dir(user.cache).warnings
    assert call(user, "rm", REPO)[0] == 0
    assert not list(user.cache.glob("models--*"))
    assert hub.requests == asked


def test_a_model_goes_from_every_snapshot_and_other_files_stay(user, hub):
    first = user.pull()
    hub.files |= {"README.md": b"A new commit"}
    assert user.pull() != first
    readme = first.parent / "README.md"
    readme.write_text("Another tool's")
    assert call(user, "rm", user.listed()[0][0])[0] == 0
    assert (user.listed(), readme.read_text()) == ([], "Another tool's")
    assert WEIGHTS not in contents(user)
    assert not huggingface_hub.scan_cache_dir(user.cache).warnings


def test_a_companion_stays_while_a_model_needs_it(user, hub):
    hub.files |= {"m-Q8_0.gguf": OTHER, "mtp-m.gguf": WEIGHTS[:1000]}
    user.pull(f"{REPO}:Q4_K_M")
    user.pull(f"{REPO}:Q8_0")
    call(user, "rm", f"{REPO}:Q4_K_M")
    assert WEIGHTS[:1000] in contents(user)
    call(user, "rm", f"{REPO}:Q8_0")
    assert contents(user) == []


def test_an_unfinished_download_goes_unless_it_is_running(user):
    model = user.pull()
    partial = model.resolve().with_name("abc.incomplete")
    partial.write_bytes(OTHER)
    with (user.cache / ".locks/models--owner--model/abc.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process is downloading" in call(user, "rm", REPO)[1]
    assert call(user, "rm", REPO)[0] == 0
    assert (partial.exists(), model.read_bytes()) == (False, WEIGHTS)


def test_a_file_of_the_users_own_is_never_removed(user):
    own = user.home / "own.gguf"
    own.write_bytes(WEIGHTS)
    assert "is a path" in call(user, "rm", own)[1]
    link = user.pull()
    link.resolve().unlink()
    link.unlink()
    link.symlink_to(own)
    assert call(user, "rm", REPO) == (0, f"removed {REPO}:m-Q4_K_M, which freed 0.0 kB\n")
    assert own.read_bytes() == WEIGHTS


def test_show_takes_a_downloaded_models_name_and_downloads_nothing(user, hub, pocket_gguf):
    hub.files = {"m-Q4_K_M.gguf": pocket_gguf.read_bytes()}
    assert (call(user, "show", REPO), hub.requests) == (
        (1, f"outrider: {REPO} is not downloaded; see outrider list\n"),
        0,
    )
    path = user.pull()
    assert call(user, "show", f"{REPO}:Q4_K_M")[1].splitlines()[0].split() == ["path", str(path)]
