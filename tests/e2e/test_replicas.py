"""Two replicas behind SGLang's router, by the recipe of docs/several-gpus.md."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import namespaces
import pytest

ROOT = Path(__file__).resolve().parents[2]
ROUTER = "http://127.0.0.1:30000"
TURNS = 12
TOPICS = ["total", "merge", "parse", "visit"]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    with opener.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=60) as reply:
        return reply.read().decode()


def metric(server, name):
    return float(re.search(rf"(?m)^outrider_{name} (\S+)", fetch(f"{server.url}/metrics")).group(1))


def recipe():
    """The router's flags, as the manual gives them."""
    command = re.search(r"(?s)python -m sglang_router.*?[^\\]\n", (ROOT / "docs/several-gpus.md").read_text()).group()
    return command.replace("\\\n", "").split()[1:]


def healthy_workers():
    try:
        return sum(worker["is_healthy"] for worker in json.loads(fetch(f"{ROUTER}/workers"))["workers"])
    except urllib.error.URLError:
        return 0


def take_turn(messages):
    reply = json.loads(fetch(f"{ROUTER}/v1/chat/completions", {"model": "m", "messages": messages, "max_tokens": 8}))
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    messages.append({"role": "user", "content": f"Explain line {len(messages)}."})
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def replicas(serve, pocket_gguf, tmp_path):
    pytest.importorskip("sglang_router")
    with namespaces.Machine().entered():
        flags = ["--device", "cpu", "--threads", "1", "--no-think", "--ctx", "2048"]
        servers = [serve(pocket_gguf, *flags, "--port", port) for port in (8081, 8082)]
        with (tmp_path / "router").open("wb") as log:
            variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
            router = subprocess.Popen([sys.executable, *recipe()], stdout=log, stderr=log, env=variables)
        try:
            deadline = time.monotonic() + 60
            while healthy_workers() < 2:
                assert router.poll() is None and time.monotonic() < deadline, (tmp_path / "router").read_text()
                time.sleep(0.1)
            yield servers
        finally:
            router.kill()
            router.wait()


def test_conversations_stay_cached_and_outlive_a_replica(replicas, record_property):
    def opening(topic):
        code = "".join(f"def {topic}{n}(items):\n    return {topic}(items) * {n}\n" for n in range(30))
        return [{"role": "user", "content": f"{topic}: explain this code:\n{code}"}]

    conversations = [opening(topic) for topic in TOPICS]
    with ThreadPoolExecutor() as pool:
        usage = [counts for _ in range(TURNS) for counts in pool.map(take_turn, conversations)]
    prompt, cached = map(sum, zip(*usage, strict=True))
    record_property("cached_share", cached / prompt)
    assert cached >= 0.8 * prompt
    assert all(hit > 0 for _, hit in usage[len(TOPICS) :]), "a conversation changed its replica"
    assert all(metric(server, "prompt_tokens_total") > 0 for server in replicas)
    assert sum(metric(server, "cached_tokens_total") for server in replicas) == cached

    replicas[0].process.kill()
    for messages in [*conversations, opening("other")]:
        assert take_turn(messages)[0] > 0


def test_the_gauges_that_llm_d_is_pointed_at_exist(serve, pocket_gguf):
    server = serve(pocket_gguf, "--device", "cpu", "--threads", "1", "--ctx", "2048", "--cache-tokens", "2048")
    names = re.findall(r'Spec: "outrider_(\w+)"', (ROOT / "docs/several-gpus.md").read_text())
    assert [metric(server, name) for name in names] == [0, 0, 0]
    body = {"prompt": [5] * 512, "max_tokens": 1500, "ignore_eos": True}
    fullest = 0
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(fetch, f"{server.url}/v1/completions", body)
        while not reply.done():
            fullest = max(fullest, metric(server, "cache_usage_ratio"))
            time.sleep(0.01)
    assert json.loads(reply.result())["usage"]["completion_tokens"] == 1500
    assert 0.25 <= fullest <= 1
