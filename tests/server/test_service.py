"""`outrider serve` as a service: its defaults, its log, several models, and `outrider connect`."""

import json
import os
import re
import select
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import openai
import pytest
from wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, begin, fetch, metrics, question, read_reply, wait_for

SMALL = ["--device", "cpu", "--threads", "1", "--ctx", "2k", "--max-requests", "4"]
ENDLESS = {"prompt": "0, 0, 0,", "ignore_eos": True, "temperature": 0, "stream": True}


@pytest.fixture(scope="module")
def with_defaults(start_scripted):
    defaults = {"think": False, "think_budget": 9, "max_tokens": 50, "template_kwargs": '{"enable_thinking": false}'}
    return start_scripted(defaults=defaults)


@pytest.mark.parametrize(
    ("route", "fields", "thinks"),
    [
        (CHAT, {}, False),
        (RESPONSES, {}, False),
        (CHAT, {"reasoning_effort": "low"}, True),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, True),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, True),
    ],
)
def test_a_request_overrides_the_servers_thinking(with_defaults, route, fields, thinks):
    asked = with_defaults.submit(route, question(route, **fields))
    assert (asked["prompt"].endswith("<think>\n"), asked["constrained"]) == (thinks, thinks)


def test_messages_still_think_only_when_asked(start_scripted):
    scripted = start_scripted(defaults={"think": True, "think_budget": 2})
    assert not scripted.submit(MESSAGES, question(MESSAGES))["prompt"].endswith("<think>\n")
    assert scripted.submit(CHAT, question(CHAT))["prompt"].endswith("<think>\n")


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, COMPLETIONS])
def test_no_request_exceeds_the_cap(with_defaults, route):
    caps = [with_defaults.submit(route, question(route, max_tokens=asked))["max_tokens"] for asked in (None, -1, 99, 7)]
    assert caps == [50, 50, 50, 7]


def test_flags_set_the_name_the_template_its_arguments_and_the_cap(serve, pocket_gguf, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("\ufeff{{ a }}{{ b }}{{ messages[-1].content }}\r\n")
    flags = ["--alias", "mine", "--chat-template", template, "--chat-template-kwargs", '{"a": "def ", "b": "add"}']
    server = serve(pocket_gguf, *SMALL, *flags, "-n", "6", "--temperature", "0")
    for kwargs, prompt in [({}, "def add("), ({"b": "total_price"}, "def total_price(")]:
        chat = fetch(server.url, CHAT, question(CHAT, "(", chat_template_kwargs=kwargs, model="any")).json
        plain = fetch(server.url, COMPLETIONS, {"prompt": prompt}).json
        assert chat["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]
        assert chat["choices"][0]["message"]["content"].strip() == plain["choices"][0]["text"].strip()
        assert (chat["model"], chat["usage"]["completion_tokens"]) == ("mine", 6)


def test_the_servers_budget_ends_the_reasoning(serve, pocket_gguf):
    server = serve(pocket_gguf, *SMALL, "--think-budget", "2", "--temperature", "0")
    asked = question(CHAT, "Write a Python function walk. List a folder.", max_tokens=40)

    def reasoning_tokens(**fields):
        return fetch(server.url, CHAT, asked | fields).json["usage"]["completion_tokens_details"]["reasoning_tokens"]

    assert reasoning_tokens() == reasoning_tokens(thinking_budget=2) < reasoning_tokens(thinking_budget=30)


def test_the_log_is_dated_and_has_a_line_for_every_request(serve, pocket_gguf):
    server = serve(pocket_gguf, *SMALL, "--api-key", "s3cret", "--log-level", "trace")
    key = {"x-api-key": "s3cret"}
    fetch(server.url, "/health")
    fetch(server.url, "/v1/models?key=s3cret")
    fetch(server.url, "/v1/models", None, key)
    fetch(server.url, CHAT, question(CHAT, "Private", temperature=-1), key)
    fetch(server.url, CHAT, question(CHAT, model="x", logit_bias={"1": 1}, tool_choice={"type": "a\nb\x1b"}), key)
    fetch(server.url, MESSAGES + "/count_tokens", question(MESSAGES, "Private"), key)
    fetch(server.url, RESPONSES, question(RESPONSES, "x y " * 1500, stream=True), key)
    fetch(server.url, COMPLETIONS, {"prompt": [7] * 1000, "max_tokens": 1}, key)
    assert server.stop() == 0
    for line in server.log.splitlines():
        assert abs(datetime.now(UTC) - datetime.fromisoformat(line.split()[0])).total_seconds() < 600
    expected = [
        "GET /health: 200",
        "GET /v1/models: refused with status 401: the API key is missing or wrong",
        "GET /v1/models: 200",
        f"POST {CHAT}: refused with status 400: temperature must be from 0 to 100",
        f"POST {CHAT}: refused with status 400",
        f"POST {MESSAGES}/count_tokens to pocket-Q4_K_M: 200",
        f"POST {RESPONSES} to pocket-Q4_K_M: refused with status 400",
        f"POST {COMPLETIONS} to pocket-Q4_K_M: request 1",
    ]
    lines = re.findall(r" 127\.0\.0\.1 (.*)", server.log)
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected
    assert re.search(r"request 1: prefill is at \d+ of 1000 tokens \(\d+%\)", server.log)
    assert not re.search("s3cret|Private|\x1b", server.log)


def test_the_level_leaves_out_lesser_lines(serve, pocket_gguf):
    server = serve(pocket_gguf, *SMALL, "--log-level", "info")
    fetch(server.url, "/health")
    fetch(server.url, COMPLETIONS, {"prompt": [7] * 500, "max_tokens": 1})
    server.stop()
    assert {line.split()[1] for line in server.log.splitlines()} == {"info"}


def is_silent(connection):
    return not select.select([connection], [], [], 0.5)[0]


class Several:
    def __init__(self, server, folder):
        self.server, self.url, self.folder = server, server.url, folder

    def states(self):
        return {model["id"]: model["state"] for model in fetch(self.url, "/v1/models").json["data"]}

    def ask(self, model):
        return fetch(self.url, COMPLETIONS, {"model": model, "prompt": "def add(", "max_tokens": 5, "temperature": 0})

    def loads(self, model):
        return metrics(self.url)[f'outrider_model_loads_total{{model="{model}"}}']


@pytest.fixture
def several(serve, pocket_gguf, tmp_path):
    """several(*flags) serves copies of the pocket model as a, b and c."""
    started = []

    def start(*flags):
        models = [shutil.copy(pocket_gguf, tmp_path / f"{name}.gguf") for name in "abc"]
        started.append(serve(*models, *SMALL, "--ctx", "16k", *flags))
        return Several(started[-1], tmp_path)

    yield start
    assert [server.stop() for server in started] == [0]


def test_models_load_on_demand_one_at_a_time(several):
    server = several("--alias", "org/first:Q4")
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="any")
    assert server.states() == {"org/first:Q4": "loaded", "b": "unloaded", "c": "unloaded"}
    assert client.models.retrieve("org/first:Q4").context_length == 16384
    assert "context_length" not in client.models.retrieve("b").to_dict()
    first = server.ask(None).json
    assert first["model"] == server.ask("a").json["model"] == "org/first:Q4"

    with ThreadPoolExecutor(4) as pool:
        for reply in pool.map(server.ask, "bbbb"):
            assert (reply.json["model"], reply.json["choices"]) == ("b", first["choices"])
    assert server.states() == {"org/first:Q4": "unloaded", "b": "loaded", "c": "unloaded"}
    assert client.models.retrieve("org/first:Q4").context_length == 16384
    assert (server.loads("b"), metrics(server.url)['outrider_generated_tokens_total{model="b"}']) == (1, 20)

    unknown = server.ask("d")
    assert (unknown.status, unknown.message) == (404, "this server has no model d; it has org/first:Q4, b, c")
    with ThreadPoolExecutor(6) as pool:
        assert [reply.json["model"] for reply in pool.map(server.ask, "cbcbcb")] == list("cbcbcb")


def test_a_busy_model_is_left_to_finish_and_takes_no_newcomers(several):
    server = several()
    with begin(server.url, COMPLETIONS, ENDLESS) as busy, ThreadPoolExecutor(2) as pool:
        assert busy.recv(1)
        with begin(server.url, COMPLETIONS, ENDLESS | {"model": "c"}) as leaves:
            assert is_silent(leaves)
        wait_for(lambda: "the client has gone" in server.server.log)
        assert server.ask("a").status == 200

        waiting = pool.submit(server.ask, "b")
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        newcomer = pool.submit(server.ask, "a")
        with pytest.raises(TimeoutError):
            newcomer.result(0.5)
        assert (server.states()["a"], fetch(server.url, "/health").status) == ("loaded", 200)
        busy.close()
        assert (waiting.result().json["model"], newcomer.result().json["model"]) == ("b", "a")
    assert [server.loads(model) for model in "abc"] == [2, 1, 0]


def test_a_shutdown_refuses_those_who_wait_for_a_model(several):
    server = several()
    with begin(server.url, COMPLETIONS, ENDLESS) as busy:
        assert busy.recv(1)
        with begin(server.url, COMPLETIONS, ENDLESS | {"model": "b"}) as waiting:
            assert is_silent(waiting)
            server.server.process.terminate()
            assert read_reply(waiting).message == "the server is shutting down"
    assert server.server.process.wait(30) == 0


def test_the_least_recently_used_makes_room(several):
    server = several("--max-loaded", "2")
    assert [server.ask(model).status for model in "bac"] == [200] * 3
    assert server.states() == {"a": "loaded", "b": "unloaded", "c": "loaded"}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("loaded", ["1", "3"])
def test_models_on_a_gpu_load_beside_running_ones_and_keep_their_text(several, loaded):
    server = several("--device", "cuda", "--max-loaded", loaded)
    expected = server.ask("a").json["choices"]
    for models in "aabaac", "cbacba":
        with ThreadPoolExecutor(6) as pool:
            assert [reply.json["choices"] for reply in pool.map(server.ask, models)] == [expected] * 6


def test_an_idle_model_unloads_and_comes_back(several):
    server = several("--idle-unload", "0.3s")
    before = server.ask("a").json["choices"]
    wait_for(lambda: metrics(server.url)['outrider_model_loaded{model="a"}'] == 0)
    wait_for(lambda: "unloaded a, which was idle" in server.server.log)
    assert fetch(server.url, "/health").status == 200
    assert server.ask("a").json["choices"] == before


def test_a_model_that_does_not_load_beside_another_loads_alone(several):
    """Its file is away for as long as the other is busy, which stands in for a lack of memory."""
    server = several("--max-loaded", "2")
    away = (server.folder / "b.gguf").rename(server.folder / "away")
    with begin(server.url, COMPLETIONS, ENDLESS) as busy, ThreadPoolExecutor(1) as pool:
        assert busy.recv(1)
        waiting = pool.submit(server.ask, "b")
        wait_for(lambda: "so it will be tried alone" in server.server.log)
        away.rename(server.folder / "b.gguf")
        busy.close()
        assert waiting.result().json["model"] == "b"
    assert server.states() == {"a": "unloaded", "b": "loaded", "c": "unloaded"}


def test_a_failed_load_is_tried_alone_and_then_costs_no_other_model(several):
    server = several("--max-loaded", "2")
    (server.folder / "b.gguf").write_bytes(b"GGUF")
    refused = server.ask("b")
    assert (refused.status, refused.json["error"]["code"], "b.gguf" in refused.message) == (503, "load_failed", True)
    wait_for(lambda: "so it will be tried alone" in server.server.log)
    assert server.states() == {"a": "unloaded", "b": "failed", "c": "unloaded"}
    assert (server.ask("a").status, server.ask("b").message) == (200, refused.message)
    assert (server.states()["a"], fetch(server.url, "/health").status) == ("loaded", 200)


def test_a_fault_in_any_model_shows_at_the_start(outrider, pocket_gguf, tmp_path):
    (tmp_path / "b.gguf").write_bytes(b"GGUF")
    for second, status, reason in [(tmp_path / "b.gguf", 1, "b.gguf"), (pocket_gguf, 2, "two models are named")]:
        words = [outrider, "serve", pocket_gguf, second, "--port", "0", *SMALL]
        done = subprocess.run(words, capture_output=True, text=True, timeout=60)
        assert done.returncode == status
        assert re.match(f"outrider: .*{reason}", done.stderr.splitlines()[-1])


AWKWARD = """it's "$(b)" \\ 1.5"""


@pytest.fixture(scope="module")
def guarded(serve, pocket_gguf):
    names = ["--alias", "first", "--alias", AWKWARD]
    return serve(pocket_gguf, pocket_gguf, *SMALL, *names, "--api-key", "s3cret", "-n", "200")


@pytest.fixture
def connect(outrider, guarded):
    def connect(*words, key="s3cret"):
        variables = {"OUTRIDER_PORT": guarded.url.rsplit(":", 1)[1]} | ({"OUTRIDER_API_KEY": key} if key else {})
        done = subprocess.run([outrider, "connect", *words], env=variables, capture_output=True, text=True, timeout=60)
        assert "s3cret" not in done.stdout + done.stderr
        return done

    return connect


def test_connect_claude_is_for_a_shell_and_loads_the_model_to_learn_its_context(connect, guarded):
    done = connect("claude", AWKWARD)
    shell = {"PATH": os.defpath, "OUTRIDER_API_KEY": "s3cret"}
    shown = subprocess.run(["sh", "-c", done.stdout + "env"], env=shell, capture_output=True, text=True, check=True)
    variables = dict(line.split("=", 1) for line in shown.stdout.splitlines())
    assert (variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_AUTH_TOKEN"]) == (guarded.url, "s3cret")
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == AWKWARD
    assert (variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("2048", "200")
    assert "a context of 2048 tokens is small for claude" in done.stderr


def test_connect_codex_can_head_an_existing_file(connect, guarded):
    theirs = 'sandbox_mode = "read-only"\n[model_providers.other]\nname = "Other"\n'
    config = tomllib.loads(connect("codex", AWKWARD).stdout + theirs)
    assert (config["model"], config["sandbox_mode"]) == (AWKWARD, "read-only")
    assert (config["model_context_window"], config["model_auto_compact_token_limit"]) == (2048, 1848)
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], provider["env_key"]) == (guarded.url + "/v1", "OUTRIDER_API_KEY")


def test_connect_opencode_and_aider_are_json(connect, guarded):
    config = json.loads(connect("opencode", AWKWARD, "--url", guarded.url + "/v1/").stdout)
    provider, model = config["model"].split("/", 1)
    assert config["provider"][provider]["models"][model]["limit"] == {"context": 2048, "output": 200}
    assert config["provider"][provider]["options"] == {
        "baseURL": guarded.url + "/v1",
        "apiKey": "{env:OUTRIDER_API_KEY}",
    }
    aider = connect("aider")
    assert json.loads(aider.stdout)["openai/first"]["max_input_tokens"] == 1848
    assert "aider --model 'openai/first'" in aider.stderr


def test_connect_says_why_it_cannot(connect, start_scripted):
    loading, ended = start_scripted(loading=True), start_scripted()
    ended.server.stop()
    for done, reason in [
        (connect("codex", key=None), "wants a key; put it in OUTRIDER_API_KEY"),
        (connect("codex", key="wrong"), "wants another key"),
        (connect("codex", "absent"), "has no model absent; it has first"),
        (connect("codex", "--url", loading.url), "the model is still loading"),
        (connect("codex", "--url", ended.url), "start outrider serve"),
    ]:
        assert (done.returncode, done.stdout, reason in done.stderr) == (1, "", True), done.stderr


def test_connect_tells_the_tools_whether_the_model_sees(connect, serve, seeing_pocket):
    seeing = serve(seeing_pocket, *SMALL, "--alias", "first", "--image-max-tokens", "300")
    for words, sees in ((), False), (("--url", seeing.url), True):
        model = json.loads(connect("opencode", *words).stdout)["provider"]["outrider"]["models"]["first"]
        assert model.get("modalities") == ({"input": ["text", "image"], "output": ["text"]} if sees else None)
        assert json.loads(connect("aider", *words).stdout)["openai/first"]["supports_vision"] is sees
