"""Fixtures that put a scripted generator, or the pocket model, behind the real server."""

import functools
import itertools
import json
import os
from pathlib import Path

import pytest
import sdk_chats
import wire


class Scripted:
    """A running scripted_server."""

    def __init__(self, server, folder):
        self.server, self.url, self.folder = server, server.url, folder
        self.numbers = itertools.count()
        self.fetch = functools.partial(wire.fetch, server.url)

    def say(self, text, **how):
        """Queues the model's next reply. scripted_server.cpp lists what `how` may hold."""
        (self.folder / "replies" / f"{next(self.numbers):06}.json").write_text(json.dumps({"text": text, **how}))

    def recorded(self, event):
        whole_lines = (self.folder / "record.jsonl").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, whole_lines) if entry["event"] == event]

    @property
    def request(self):
        """What the generator was last asked."""
        lines = (self.folder / "record.jsonl").read_text().split("\n")[:-1]
        return next(entry for entry in map(json.loads, reversed(lines)) if entry["event"] == "submit")

    def cpu_seconds(self):
        """Unlike the clock, this does not depend on what else the machine is doing."""
        fields = Path(f"/proc/{self.server.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    def submit(self, route, body):
        """What the generator is asked for this body."""
        self.say("ok")
        reply = self.fetch(route, body)
        assert reply.status == 200, reply.text
        return self.request


@pytest.fixture(scope="module")
def start_scripted(build_dir, pocket_gguf, start_server, tmp_path_factory):
    def start(loading=False, model=pocket_gguf, **options):
        folder = tmp_path_factory.mktemp("script")
        if loading:
            (folder / "loading").touch()
        return Scripted(start_server(build_dir / "scripted_server", model, folder, json.dumps(options)), folder)

    return start


@pytest.fixture(scope="module")
def shared_scripted(start_scripted):
    scripted = start_scripted(heartbeat_ms=100)
    yield scripted
    assert scripted.server.stop() == 0, scripted.server.log


@pytest.fixture
def scripted(shared_scripted):
    yield shared_scripted
    for unused in (shared_scripted.folder / "replies").iterdir():
        unused.unlink()


@pytest.fixture(params=[sdk_chats.ChatCompletions, sdk_chats.Responses, sdk_chats.Messages])
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def new_chat(request, dialect):
    """new_chat(url, tools=...) in each dialect, streamed and not."""
    return lambda url, **options: dialect(url, request.param, **options)
