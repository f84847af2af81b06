"""What must not stop the server, and how it stops when it must."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from awkward_requests import held_to, slow_schema
from wire import CHAT, COMPLETIONS, begin, connect, fetch, metrics, question, read_reply, wait_for

SMALL = ["--device", "cpu", "--threads", "1", "--ctx", "2048", "--max-requests", "4"]


@pytest.fixture
def piped(outrider, pocket_gguf):
    """A server whose log is a pipe of one page, which has been read up to the line that gives its URL."""
    command = [outrider, "serve", pocket_gguf, "--port", "0", *SMALL]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found for line in process.stderr if (found := re.search(r"http://\S+", line))).group()
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            yield process, url
        finally:
            process.kill()


def log_lines(url, count):
    """Each refusal is a line of about 130 bytes."""
    request = b"GET /v1/completions HTTP/1.1\r\n\r\n"
    with connect(url) as connection, connection.makefile("rb") as replies:
        for _ in range(count // 100):
            connection.sendall(request * 100)
            for _ in range(100):
                next(line for line in replies if b"takes POST" in line)


@pytest.mark.parametrize("reader", ["leaves", "stalls"])
def test_the_logs_reader_changes_nothing(piped, reader):
    process, url = piped
    if reader == "leaves":
        process.stderr.close()
    log_lines(url, 500)
    for _ in range(3):
        assert fetch(url, CHAT, question(CHAT, max_tokens=2)).status == 200
    process.terminate()
    assert process.wait(timeout=20) == 0


@pytest.mark.parametrize("count", [6_000, 18_000], ids=["within", "past"])
def test_a_reader_that_returns_gets_every_line_or_their_count(piped, count):
    process, url = piped
    log_lines(url, count)
    kept = dropped = 0
    while kept + dropped < count:
        line = process.stderr.readline()
        assert line
        kept += "refused with status 405" in line
        dropped += int(line.split()[-1]) if line.startswith("lines dropped") else 0
    assert (kept + dropped, dropped > 0) == (count, count > 6_000)


def test_a_second_signal_ends_the_process_at_once(start_scripted):
    scripted = start_scripted(shutdown_grace_ms=0)
    scripted.say("never", first_delay_ms=600_000, stuck=True)
    process = scripted.server.process
    with begin(scripted.url, CHAT, question(CHAT)) as client:
        wait_for(lambda: scripted.recorded("submit"))
        process.send_signal(signal.SIGTERM)
        assert read_reply(client).status == 503
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(timeout=0.3)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=5) == 128 + signal.SIGINT


def test_a_failed_engine_turns_health_to_503_and_ends_the_process(start_scripted):
    scripted = start_scripted(shutdown_grace_ms=600_000)
    scripted.say("one", failure="out of memory")
    assert scripted.fetch(CHAT, question(CHAT)).status == 500
    assert scripted.fetch("/health").status == 200
    scripted.say("never", first_delay_ms=600_000)
    with begin(scripted.url, CHAT, question(CHAT)) as waiting:
        wait_for(lambda: len(scripted.recorded("submit")) == 2)
        scripted.say("two", failure="an illegal memory access", fatal=True)
        assert scripted.fetch(CHAT, question(CHAT)).status == 500
        health, later = scripted.fetch("/health"), scripted.fetch(CHAT, question(CHAT))
        assert (health.status, health.json) == (503, {"status": "failed"})
        assert (later.status, later.message) == (503, "the engine has failed: an illegal memory access")
        assert read_reply(waiting).status == 503
    assert scripted.server.process.wait(timeout=20) == 1
    assert scripted.server.log.endswith("the engine has failed: an illegal memory access\n")


def test_slow_schemas_hold_up_neither_other_requests_nor_the_end(serve, pocket_gguf):
    server = serve(pocket_gguf, *SMALL)
    with contextlib.ExitStack() as clients:
        for number in range(12):
            clients.enter_context(begin(server.url, CHAT, held_to(slow_schema(number)) | {"max_tokens": 1}))
        with begin(server.url, COMPLETIONS, question(COMPLETIONS, max_tokens=2)) as plain:
            plain.settimeout(10)
            assert read_reply(plain).status == 200
    server.process.terminate()
    assert server.process.wait(timeout=9) == 0


def test_clients_share_a_cached_prefix_only_with_the_same_key(serve, pocket_gguf):
    server = serve(pocket_gguf, *SMALL, "--api-key", "one", "--api-key", "two")

    def cached(key):
        body = question(CHAT, "The password is heron. " * 40, max_tokens=1)
        return fetch(server.url, CHAT, body, {"x-api-key": key}).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) > 0 for key in ("one", "one", "two", "two", "one")] == [False, True, False, True, True]
    assert metrics(server.url, {"x-api-key": "two"})["outrider_cached_tokens_total"] > 0


def test_a_model_that_is_truncated_while_it_loads_gives_an_error(outrider, pocket_gguf, tmp_path):
    model = tmp_path / "model.gguf"

    def is_mapped(process):
        return str(model) in Path(f"/proc/{process.pid}/maps").read_text()

    def truncated_while_mapped():
        """The run, if it could be stopped at such a moment."""
        shutil.copyfile(pocket_gguf, model)
        command = [outrider, "run", model, "--device", "cpu", "--ctx", "256", "-n", "1", "-p", "hi"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not is_mapped(process):
                pass
            if process.returncode is not None:
                return None
            os.kill(process.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if caught := is_mapped(process):
                os.truncate(model, 4096)
            os.kill(process.pid, signal.SIGCONT)
            return caught and (process.stderr.read(), process.wait())

    said, status = wait_for(truncated_while_mapped, 120)
    assert (status, said.count("\n")) == (1, 1)
    # The program maps the file more than once, and may have been stopped while it gave up an earlier mapping.
    assert said.startswith((f"outrider: {model}: the file was cut short", f"outrider: {model}: the file is truncated"))
