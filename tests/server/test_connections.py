"""Connections that misbehave, limits, access, and the server's start and end."""

import base64
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    begin,
    connect,
    encode,
    fetch,
    metrics,
    question,
    raw_post,
    read_reply,
    wait_for,
)


@pytest.fixture(scope="module")
def roomy(start_scripted):
    """A server whose context is so large that long prompts are tokenised in full."""
    return start_scripted(context=1 << 22)


def running(scripted):
    return metrics(scripted.url)["outrider_requests_running"]


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first_delay_ms", [0, 600_000], ids=["decoding", "waiting"])
def test_hanging_up_cancels(scripted, stream, first_delay_ms):
    scripted.say("on and ", endless=True, first_delay_ms=first_delay_ms, delay_ms=20)
    with begin(scripted.url, CHAT, question(CHAT, stream=stream)):
        wait_for(lambda: running(scripted) == 1)
    wait_for(lambda: running(scripted) == 0, seconds=5)


def test_a_client_that_stops_reading_is_dropped_and_others_carry_on(scripted):
    scripted.say("on and ", endless=True, tokens_per_update=1)
    cancelled = 'outrider_requests_total{api="chat",outcome="cancelled"}'
    before = metrics(scripted.url).get(cancelled, 0)
    with begin(scripted.url, CHAT, question(CHAT, stream=True, logprobs=True)):
        wait_for(lambda: not any((scripted.folder / "replies").iterdir()))
        assert scripted.fetch(COMPLETIONS, {"prompt": "echo"}).json["choices"][0]["text"] == "echo"
        wait_for(lambda: metrics(scripted.url).get(cancelled, 0) > before, seconds=50)


def test_silent_clients_are_dropped_but_not_waiting_ones(start_scripted):
    scripted = start_scripted(io_timeout_ms=500)
    scripted.say("late", first_delay_ms=1200)
    with begin(scripted.url, COMPLETIONS, question(COMPLETIONS)) as waiting, connect(scripted.url) as silent:
        silent.sendall(raw_post(CHAT, question(CHAT))[:-5])
        assert read_to_end(silent) == b""
        assert read_reply(waiting).json["choices"][0]["text"] == "late"


def test_one_connection_carries_many_requests(scripted):
    bodies = [{"prompt": "first", "stream": True}, b"{", {"prompt": "third"}]
    with connect(scripted.url) as connection:
        connection.sendall(b"".join(raw_post(COMPLETIONS, body) for body in bodies))
        connection.sendall(b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        text = read_to_end(connection).decode()
    assert [part[:3] for part in text.split("HTTP/1.1 ")[1:]] == ["200", "400", "200", "200"]
    assert text.index("[DONE]") < text.index("third")
    assert text.endswith("\r\n\r\n")


def test_other_ways_of_speaking_http(scripted):
    head, body = raw_post(COMPLETIONS, {"prompt": "asked"}, "Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with connect(scripted.url) as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert read_reply(connection).json["choices"][0]["text"] == "asked"
        chunked = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n"
        connection.sendall(chunked % (len(body), body))
        assert read_reply(connection).json["choices"][0]["text"] == "asked"
        connection.sendall(raw_post(COMPLETIONS, {"prompt": "old", "stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0"))
        assert read_to_end(connection).endswith(b"\n\ndata: [DONE]\n\n")
    with connect(scripted.url) as connection:
        connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert read_reply(connection).status == 400


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (lambda: b" " * (33 << 20), {}, 413, "33554432 bytes"),
        (lambda: b"{}", {"X-Long": "x" * 70_000}, 431, "headers"),
        (lambda: b'{"a":' + b"[" * 1_000_000, {}, 400, "deeper than 128"),
        (lambda: b'{"a":[' + b"0," * 3_000_000, {}, 400, "more than 1000000"),
        (lambda: encode(question(MESSAGES, "def f(x): return x + 1; " * 500_000)), {}, 400, "prompt is too long"),
    ],
    ids=["body", "headers", "nesting", "values", "context"],
)
def test_input_past_a_limit_is_refused_at_once(scripted, body, headers, status, words):
    payload = body()
    before = scripted.cpu_seconds()
    reply = scripted.fetch(MESSAGES, payload, headers)
    assert scripted.cpu_seconds() - before < 1
    assert (reply.status, reply.json["type"]) == (status, "error")
    assert words in reply.message


@pytest.mark.parametrize(
    "body",
    [
        lambda n: question(MESSAGES, "def f(x):\n    return x + 1\n" * 40 * n),
        lambda n: {"messages": [{"role": role, "content": "a line"} for role in ["user", "assistant"] * 2 * n]},
        lambda n: question(MESSAGES, tools=[{"name": "f", "input_schema": {f"k{i}": 1 for i in range(20 * n)}}]),
    ],
    ids=["text", "messages", "keys"],
)
def test_ten_times_the_prompt_costs_about_ten_times_as_much(roomy, body):
    def cost(size, repeats):
        before = roomy.cpu_seconds()
        for _ in range(repeats):
            assert roomy.fetch(MESSAGES + "/count_tokens", body(size)).status == 200
        return roomy.cpu_seconds() - before

    assert cost(1000, 2) < 3 * cost(100, 20) + 0.05


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_by_default_other_pages_cannot_call(scripted, headers, status):
    reply = scripted.fetch(CHAT, question(CHAT), headers)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, None)


def test_health_alone_answers_to_any_host(scripted):
    probe = {"Host": "outrider.default.svc:8080"}
    assert scripted.fetch("/health", None, probe).json == {"status": "ok"}
    assert scripted.fetch("/v1/models", None, probe).status == 403


def test_hosts_and_origins_can_be_allowed(start_scripted):
    scripted = start_scripted(allowed_hosts=["gpu.example"], allowed_origins=["https://page.example/"], api_keys=["k"])
    page = {"Host": "GPU.example:80", "Origin": "https://page.example"}
    preflight = scripted.fetch(CHAT, None, {**page, "Access-Control-Request-Headers": "x-api-key"}, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (200, "x-api-key")
    reply = scripted.fetch(CHAT, question(CHAT, stream=True), {**page, "x-api-key": "k"})
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "https://page.example")
    assert scripted.fetch("/health", None, {"Origin": "https://other.example"}).status == 403


def test_a_key_guards_every_route_but_health(start_scripted):
    key = "s3cret:key"
    scripted = start_scripted(api_keys=["other", key])
    assert scripted.fetch("/health").status == 200
    for path in "/", "/page.js", "/metrics", "/v1/models", CHAT, COMPLETIONS, RESPONSES, MESSAGES + "/count_tokens":
        assert scripted.fetch(path).status == 401
    for wrong in key[:-1], key + key, "":
        reply = scripted.fetch(MESSAGES, question(MESSAGES), {"x-api-key": wrong, "Authorization": f"Bearer {wrong}"})
        assert (reply.status, reply.json["error"]["type"]) == (401, "authentication_error")
    for right in (
        {"Authorization": f"Bearer {key}", "x-api-key": "stale"},
        {"Authorization": "Bearer stale", "x-api-key": key},
        {"Authorization": "Basic " + base64.b64encode(f"anyone:{key}".encode()).decode()},
    ):
        assert scripted.fetch(CHAT, question(CHAT), right).status == 200
    assert "s3cret" not in scripted.server.log


def test_each_key_and_salt_has_a_cache_scope_of_its_own(start_scripted):
    scripted = start_scripted(api_keys=[f"key{i}" for i in range(12)])

    def scope(route, key, salt, header="x-api-key", scheme=""):
        scripted.say("ok")
        assert scripted.fetch(route, question(route, cache_salt=salt), {header: scheme + key}).status == 200
        return scripted.request["cache_scope"]

    assert len({scope(route, "key1", None) for route in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}) == 1
    assert scope(CHAT, "key1", None) == scope(CHAT, "key1", None, "Authorization", "Bearer ")
    callers = [("key0", None), ("key1", None), ("key1", "1"), ("key11", None), ("key0", "1:")]
    assert len({scope(CHAT, *caller) for caller in callers}) == len(callers)


def test_the_port_answers_while_the_model_loads(start_scripted):
    scripted = start_scripted(loading=True)
    assert (scripted.fetch("/health").status, scripted.fetch("/health").json) == (503, {"status": "loading"})
    reply = scripted.fetch(CHAT, question(CHAT))
    assert (reply.status, reply.headers["Retry-After"], reply.message) == (503, "1", "the model is still loading")
    (scripted.folder / "loading").unlink()
    wait_for(lambda: scripted.fetch("/health").status == 200)


def test_a_busy_server_still_answers_small_questions(scripted):
    scripted.say("never", first_delay_ms=600_000)
    with begin(scripted.url, CHAT, question(CHAT)):
        wait_for(lambda: running(scripted) == 1)
        assert scripted.fetch("/health").status == scripted.fetch("/v1/models").status == 200
        assert scripted.fetch(MESSAGES + "/count_tokens", question(MESSAGES)).json["input_tokens"] > 0
    wait_for(lambda: running(scripted) == 0)


def test_tokenising_does_not_hold_up_a_stream(roomy):
    roomy.say("on and ", endless=True, delay_ms=5)
    huge = raw_post(MESSAGES + "/count_tokens", question(MESSAGES, "def f(x):\n    return x + 1\n" * 200_000))
    with begin(roomy.url, CHAT, question(CHAT, stream=True)) as stream, connect(roomy.url) as other:
        stream.recv(1 << 16)
        other.sendall(huge)
        with ThreadPoolExecutor(1) as pool:
            count, arrivals = pool.submit(read_reply, other), [time.monotonic()]
            while not count.done():
                stream.recv(1 << 16)
                arrivals.append(time.monotonic())
    assert count.result().status == 200
    assert max(b - a for a, b in itertools.pairwise(arrivals)) < (arrivals[-1] - arrivals[0]) / 2
    wait_for(lambda: running(roomy) == 0)


def test_shutdown_lets_replies_end_then_tells_the_rest(start_scripted):
    scripted = start_scripted(shutdown_grace_ms=2000)
    clients = []
    for text, how, stream in [("done", 1000, False), ("never", 600_000, False), ("never", 600_000, True)]:
        scripted.say(text, first_delay_ms=how)
        clients.append(begin(scripted.url, COMPLETIONS, question(COMPLETIONS, stream=stream)))
        wait_for(lambda: len(scripted.recorded("submit")) == len(clients))
    with connect(scripted.url) as idle, clients[0] as short, clients[1] as plain, clients[2] as streamed:
        scripted.fetch("/health")
        scripted.server.process.send_signal(signal.SIGTERM)
        assert read_to_end(idle) == b""
        with pytest.raises(ConnectionRefusedError):
            fetch(scripted.url, "/health")
        assert read_reply(short).json["choices"][0]["text"] == "done"
        assert read_reply(plain).status == 503
        assert read_reply(streamed).events[-1]["error"]["message"] == "the server is shutting down"
    assert scripted.server.process.wait(timeout=30) == 0
