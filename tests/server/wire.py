"""Requests made without an SDK, to see what is really on the wire."""

import http.client
import json
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

CHAT, RESPONSES, MESSAGES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions"
CHAT_ROUTES = [CHAT, RESPONSES, MESSAGES]


def question(route: str, text: str = "hi", **fields: Any) -> dict[str, Any]:
    """The smallest body for a route."""
    if route == COMPLETIONS:
        return {"prompt": text, **fields}
    return {"input" if route == RESPONSES else "messages": [{"role": "user", "content": text}], **fields}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)

    @property
    def events(self) -> list[Any]:
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]

    @property
    def message(self) -> str:
        return self.json["error"]["message"]


def encode(body: Any) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def fetch(url: str, path: str, body: Any = None, headers: dict[str, str] | None = None, method: str = "") -> Reply:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
    try:
        payload = None if body is None else encode(body)
        connection.request(method or ("GET" if body is None else "POST"), path, payload, headers or {})
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read().decode())
    finally:
        connection.close()


def connect(url: str) -> socket.socket:
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port or 80), timeout=60)


def raw_post(path: str, body: Any, headers: str = "") -> bytes:
    payload = encode(body)
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(payload)}\r\n\r\n".encode() + payload
    )


def begin(url: str, path: str, body: Any) -> socket.socket:
    """Sends a request, and leaves its reply unread."""
    connection = connect(url)
    connection.sendall(raw_post(path, body))
    return connection


def read_reply(connection: socket.socket) -> Reply:
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return Reply(reply.status, reply.headers, reply.read().decode())


def metrics(url: str, headers: dict[str, str] | None = None) -> dict[str, float]:
    text = fetch(url, "/metrics", None, headers).text
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in lines}


def wait_for(condition: Callable[[], Any], seconds: float = 30) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result
