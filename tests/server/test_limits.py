"""Each limit of the HTTP layer, from both sides, and what is refused before a body is read."""

import contextlib
import socket
import time
from pathlib import Path

import pytest
from wire import CHAT, COMPLETIONS, begin, connect, encode, metrics, question, read_reply, wait_for

MIB = 1 << 20
SMALL_BODY = 256 << 10


def padded(size):
    return encode(question(COMPLETIONS)).ljust(size)


def head(size, path=COMPLETIONS, headers="", method="POST"):
    return f"{method} {path} HTTP/1.1\r\n{headers}Content-Length: {size}\r\n\r\n".encode()


def send_chunked(url, body):
    with connect(url) as connection:
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
        for at in range(0, len(body), 100_000):
            piece = body[at : at + 100_000]
            connection.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        connection.sendall(b"0\r\n\r\n")
        return read_reply(connection)


@contextlib.contextmanager
def uploading(url, size):
    """A request that the server has agreed to read, of which no byte of the body is sent yet."""
    with connect(url) as connection:
        connection.sendall(head(size, headers="Expect: 100-continue\r\n"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        yield connection


def peak_mib(scripted):
    return int(Path(f"/proc/{scripted.server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


@pytest.fixture(scope="module")
def guarded(start_scripted):
    return start_scripted(api_keys=["k"])


@pytest.fixture
def tight(start_scripted):
    return start_scripted(max_body_bytes=3 * MIB, max_in_flight_bytes=2 * MIB)


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", CHAT, "", 401),
        ("POST", CHAT, "x-api-key: wrong\r\nExpect: 100-continue\r\n", 401),
        ("POST", CHAT, "x-api-key: k\r\nHost: rebound.example\r\n", 403),
        ("POST", CHAT, "x-api-key: k\r\nOrigin: https://page.example\r\n", 403),
        ("POST", "/v1/embeddings", "x-api-key: k\r\n", 404),
        ("PUT", CHAT, "x-api-key: k\r\n", 405),
        ("POST", CHAT, "x-api-key: k\r\nContent-Encoding: gzip\r\n", 415),
        ("POST", "/health", "", 404),
        ("GET", "/health", "", 200),
        ("OPTIONS", CHAT, "", 200),
    ],
)
def test_the_head_alone_decides(guarded, method, path, headers, status):
    with connect(guarded.url) as connection:
        connection.settimeout(10)
        connection.sendall(head(30 * MIB, path, headers, method))
        reply = read_reply(connection)
    assert (reply.status, reply.headers["Connection"]) == (status, "close")


def test_a_refused_body_is_not_kept_and_its_sender_still_gets_the_reply(guarded):
    before = peak_mib(guarded)
    with connect(guarded.url) as connection:
        connection.sendall(head(30 * MIB))
        for _ in range(6):
            connection.sendall(bytes(5 * MIB))
            time.sleep(0.5)
        assert read_reply(connection).status == 401
    assert peak_mib(guarded) < before + 8


def test_a_refused_body_is_not_taken_for_a_request(guarded):
    inner = b"GET /health HTTP/1.1\r\n\r\n"
    with connect(guarded.url) as connection:
        connection.sendall(head(len(inner)) + inner)
        assert b"".join(iter(lambda: connection.recv(1 << 16), b"")).count(b"HTTP/1.1 ") == 1


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413)])
def test_the_size_of_a_body(scripted, tight, extra, status):
    assert scripted.fetch(COMPLETIONS, padded(32 * MIB + extra)).status == status
    assert send_chunked(tight.url, padded(3 * MIB + extra)).status == status


@pytest.mark.parametrize(("size", "status"), [(59 << 10, 200), (61 << 10, 431)])
def test_the_size_of_the_headers(scripted, size, status):
    assert scripted.fetch("/health", None, {"X-Long": "x" * size}).status == status


def test_a_chunks_header_cannot_go_on_for_ever(scripted):
    with connect(scripted.url) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;".encode() + b"x" * MIB)
        connection.settimeout(10)
        assert read_reply(connection).status == 400


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 400)])
def test_the_depth_and_the_values_of_json(scripted, extra, status):
    depth, values = 127 + extra, 1_000_000 - 3 + extra
    for unknown in b"[" * depth + b"]" * depth, b"[" + b"0," * (values - 1) + b"0]":
        assert scripted.fetch(COMPLETIONS, b'{"prompt": "hi", "unknown": %s}' % unknown).status == status


@pytest.mark.parametrize(("count", "size", "status"), [(64, 4096, 200), (65, 1, 400), (1, 4097, 400)])
def test_the_count_and_size_of_stop_strings(scripted, count, size, status):
    stop = [str(i).ljust(size, "x") for i in range(count)]
    assert scripted.fetch(COMPLETIONS, question(COMPLETIONS, stop=stop)).status == status


def test_bodies_in_flight_have_a_total_limit(tight):
    with uploading(tight.url, MIB) as first, uploading(tight.url, MIB):
        for reply in tight.fetch(COMPLETIONS, padded(SMALL_BODY + 1)), send_chunked(tight.url, padded(MIB)):
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            assert "--max-in-flight-mb" in reply.message
        assert tight.fetch(COMPLETIONS, padded(SMALL_BODY - 1000)).status == 200
        first.close()
        wait_for(lambda: tight.fetch(COMPLETIONS, padded(MIB - 1000)).status == 200)
        assert tight.fetch(COMPLETIONS, padded(MIB + 1)).status == 503
    wait_for(lambda: tight.fetch(COMPLETIONS, padded(3 * MIB)).status == 200)


def test_a_body_counts_as_what_it_takes_once_parsed(tight):
    numbers = question(COMPLETIONS, unknown=[0] * 30_000)
    with uploading(tight.url, MIB):
        assert tight.fetch(COMPLETIONS, padded(len(encode(numbers)))).status == 200
        assert tight.fetch(COMPLETIONS, numbers).status == 503
    wait_for(lambda: tight.fetch(COMPLETIONS, numbers).status == 200)


@pytest.mark.parametrize(("limit_mib", "whole"), [(256, 2), (1, 1)])
def test_unread_replies_have_a_total_limit(start_scripted, limit_mib, whole):
    scripted = start_scripted(max_in_flight_bytes=limit_mib * MIB)
    ended = 'outrider_requests_total{api="chat",outcome="length"}'
    with contextlib.ExitStack() as stack:
        clients = []
        for _ in range(2):
            # The reply has about 9 MB, which is more than the kernel's buffers take.
            scripted.say("on and ", endless=True, tokens_per_update=1000)
            clients.append(stack.enter_context(begin(scripted.url, CHAT, question(CHAT, logprobs=True))))
            wait_for(lambda: metrics(scripted.url).get(ended) == len(clients))
        assert sum(client.recv(1, socket.MSG_PEEK) != b"" for client in clients) == whole
        assert read_reply(clients[0]).status == 200


@pytest.mark.parametrize(("tokens", "finished"), [(10_000, True), (130_000, False)])
def test_a_stream_may_get_only_so_far_ahead_of_its_reader(scripted, tokens, finished):
    scripted.say("on and ", endless=True, tokens_per_update=1)
    with begin(scripted.url, CHAT, question(CHAT, stream=True, max_tokens=tokens)) as client:
        client.recv(1)
        wait_for(lambda: metrics(scripted.url)["outrider_requests_running"] == 0)
        time.sleep(0.5)
        tail = b""
        while b"[DONE]" not in tail and (more := client.recv(1 << 16)):
            tail = tail[-10:] + more
    assert (b"[DONE]" in tail) == finished


def test_the_number_of_connections(start_scripted):
    scripted = start_scripted(max_connections=2)
    with connect(scripted.url), connect(scripted.url) as second:
        reply = scripted.fetch("/health")
        second.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert read_reply(second).status == 200
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "--max-connections" in reply.message
    wait_for(lambda: scripted.fetch("/health").status == 200)


@pytest.mark.parametrize("sent", [0, 10, -5], ids=["idle", "head", "body"])
def test_the_time_to_send_a_request(start_scripted, sent):
    scripted = start_scripted(io_timeout_ms=1500)
    request = head(100) + padded(100)
    with connect(scripted.url) as prompt, connect(scripted.url) as late:
        for connection in prompt, late:
            connection.sendall(request[:sent])
        time.sleep(0.3)
        prompt.sendall(request[sent:])
        assert read_reply(prompt).status == 200
        late.settimeout(10)
        assert late.recv(100) == b""


@pytest.mark.parametrize(("pause", "whole"), [(0.3, True), (3, False)])
def test_the_time_to_go_on_reading(start_scripted, pause, whole):
    scripted = start_scripted(io_timeout_ms=1500)
    scripted.say("on and ", endless=True, tokens_per_update=1000)
    with begin(scripted.url, CHAT, question(CHAT, logprobs=True)) as client:
        client.recv(1)
        time.sleep(pause)
        assert (b'"usage"' in b"".join(iter(lambda: client.recv(1 << 16), b""))) == whole
