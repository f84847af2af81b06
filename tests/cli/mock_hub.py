"""Hugging Face and ModelScope on loopback: the APIs on one port, and large files behind a redirect to another."""

import contextlib
import hashlib
import json
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPO = "owner/model"
WEIGHTS = random.Random(1).randbytes(300_000)
FILES_A_PAGE = 3


@dataclass
class Seen:
    """One request for a file's content."""

    path: str
    start: int
    at_cdn: bool
    authorization: str | None
    cookie: str | None
    size: int


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    cut_at: int | None = None


def is_large(path: str) -> bool:
    return path.endswith((".gguf", ".safetensors"))


def git_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def as_json(value: Any) -> Reply:
    return Reply(200, json.dumps(value).encode())


class MockHub:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.seen: list[Seen] = []
        self.requests = 0
        self.token: str | None = None  # makes the repository private
        self.lists_commits = True
        self.forced: Reply | None = None  # the answer to everything
        self.intercept: Callable[[BaseHTTPRequestHandler], Reply | None] = lambda request: None  # answers in its place
        self.honours_ranges = True
        self.tamper: Callable[[Reply], None] = lambda reply: None  # changes each large file's reply
        self.before_cut: Callable[[], Any] = lambda: None
        self._servers = [self._listen(self._answer_api), self._listen(self._answer_cdn)]
        self.url, self._cdn_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def commit(self) -> str:
        return git_id(repr(sorted((path, git_id(content)) for path, content in self.files.items())).encode())

    def bytes_sent(self, path: str) -> int:
        return sum(seen.size for seen in self.seen if seen.path == path)

    def digest(self, path: str) -> str:
        return hashlib.sha256(self.files[path]).hexdigest() if is_large(path) else git_id(self.files[path])

    def _listen(self, answer: Callable[[BaseHTTPRequestHandler], Reply]) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                hub.requests += 1
                reply = hub.forced or hub.intercept(self) or answer(self)
                self.send_response(reply.status)
                for name, value in {"Content-Length": str(len(reply.body)), **reply.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    with contextlib.suppress(ConnectionError):  # a client that has all it asked for hangs up
                        self.wfile.write(reply.body[: reply.cut_at])
                if reply.cut_at is not None:
                    hub.before_cut()

            def do_HEAD(self) -> None:
                self.do_GET()

            def log_message(self, *_: Any) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def _answer_api(self, request: BaseHTTPRequestHandler) -> Reply:
        url = urlsplit(request.path)
        if url.path.startswith("/api/v1/"):
            return self._answer_modelscope(request)
        is_authorized = self.token is None or request.headers["Authorization"] == f"Bearer {self.token}"
        before, found, rest = url.path.partition(f"/{REPO}/")
        if not found or not is_authorized:
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, path = [*map(unquote, rest.split("/", 2)), ""][:3]
        if revision != "main" and (revision != self.commit or (kind == "tree" and not self.lists_commits)):
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if before == "/api/models" and kind == "revision":
            return as_json({"id": REPO, "sha": self.commit})
        if before == "/api/models" and kind == "tree":
            return self._tree_page(url.path, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        if path not in self.files:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})

        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{self.digest(path)}"'}
        if is_large(path):
            headers |= {"Location": f"{self._cdn_url}/{quote(path)}", "X-Linked-Size": str(len(self.files[path]))}
            return Reply(302, headers=headers)
        reply = self._content(request, path, at_cdn=False)
        reply.headers |= headers
        return reply

    def _answer_modelscope(self, request: BaseHTTPRequestHandler) -> Reply:
        """The two routes that the official client, modelscope-hub 0.5, downloads a model with."""
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        route = url.path.removeprefix(f"/api/v1/models/{REPO}/")
        is_authorized = self.token is None or request.headers["Cookie"] == f"m_session_id={self.token}"
        if is_authorized and query.get("Revision") == "master":
            if route == "repo/files" and query.get("Recursive") == "True":
                entries: list[dict[str, Any]] = [{"Type": "tree", "Path": "onnx", "Size": 0, "Sha256": ""}]
                for path, content in self.files.items():
                    digest = hashlib.sha256(content).hexdigest()
                    entries.append({"Type": "blob", "Path": path, "Size": len(content), "Sha256": digest})
                return as_json({"Code": 200, "Success": True, "Data": {"Files": entries}})
            if route == "repo" and (path := query.get("FilePath", "")) in self.files:
                if is_large(path):
                    return Reply(302, headers={"Location": f"{self._cdn_url}/{quote(path)}"})
                return self._content(request, path, at_cdn=False)
        return Reply(404, b'{"Success": false}')

    def _answer_cdn(self, request: BaseHTTPRequestHandler) -> Reply:
        reply = self._content(request, unquote(request.path[1:]), at_cdn=True)
        self.tamper(reply)
        return reply

    def _tree_page(self, address: str, cursor: int) -> Reply:
        entries: list[dict[str, Any]] = [{"type": "directory", "oid": git_id(b""), "size": 0, "path": "onnx"}]
        for path, content in list(self.files.items())[cursor : cursor + FILES_A_PAGE]:
            entries.append({"type": "file", "oid": git_id(content), "size": len(content), "path": path})
            if is_large(path):
                entries[-1]["lfs"] = {"oid": self.digest(path), "size": len(content), "pointerSize": 134}
        reply = as_json(entries)
        if cursor + FILES_A_PAGE < len(self.files):
            reply.headers["Link"] = f'<{self.url}{address}?recursive=true&cursor={cursor + FILES_A_PAGE}>; rel="next"'
        return reply

    def _content(self, request: BaseHTTPRequestHandler, path: str, at_cdn: bool) -> Reply:
        content = self.files[path]
        first, _, last = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(int(last or len(content)) + 1, len(content))
        if "Range" not in request.headers or not self.honours_ranges:
            reply = Reply(200, content)
        else:
            reply = Reply(206, content[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"})
        if request.command == "GET":
            headers = request.headers
            self.seen.append(Seen(path, start, at_cdn, headers["Authorization"], headers["Cookie"], len(reply.body)))
        return reply
