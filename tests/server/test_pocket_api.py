"""`outrider serve` with the pocket model, which thinks and calls tools."""

import itertools
import json
import math

import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sdk_chats import ADD, WEATHER, ChatCompletions, Messages, Responses
from wire import CHAT, COMPLETIONS, MESSAGES, begin, fetch, metrics, question, wait_for

CODE = "```python\ndef scale(values, factor):\n    return [value * factor for value in values]\n```"
RENAME = f"Rename factor to ratio in this code:\n\n{CODE}"
# The model was trained on the first shape, and must be forced into the second.
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 20},
            "parameters": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
        },
        "required": ["name", "parameters"],
        "additionalProperties": False,
    },
    {
        "$defs": {"level": {"enum": ["low", "high", 3]}},
        "type": "object",
        "properties": {
            "risk": {"$ref": "#/$defs/level"},
            "lines": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 99}, {"type": "null"}]},
            "pure": {"type": "boolean"},
        },
        "required": ["risk", "lines", "pure"],
    },
]


@pytest.fixture(scope="module")
def url(serve, pocket_gguf):
    return serve(pocket_gguf, "--ctx", "32768", "--cache-tokens", "65536").url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0)


def test_a_tool_loop_over_two_questions(url, new_chat):
    chat = new_chat(url, tools=(WEATHER, ADD))
    answer = chat.ask("What is the weather in Oslo and Lima?")
    assert (answer.reasoning, answer.end) == ("I need the get_weather tool.", "tool_calls")
    assert answer.calls == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]
    answer = chat.give_results(answer, ["3 C and raining", "24 C and sunny"])
    assert (answer.text, answer.end) == ("In Oslo it is 3 C and raining. In Lima it is 24 C and sunny.", "stop")
    assert answer.cached_tokens > 0

    answer = chat.ask("What is 17 plus 25?")
    assert answer.calls == [("add", {"a": 17, "b": 25})]
    assert chat.give_results(answer, ["42"]).text == "The sum is 42."


@pytest.mark.parametrize("thinking", [False, True])
def test_tool_choice_is_enforced_with_speculation_on(url, dialect, thinking):
    def ask(text, **settings):
        chat = dialect(url, stream=True, tools=(WEATHER, ADD))
        answer = chat.ask(text, thinking=thinking, speculation="always", **settings)
        assert answer.speculation["drafted"] > 0
        return answer

    both = "What is the weather in Oslo and Lima?"
    refused = ask(both, choice="none", max_tokens=40)
    assert (refused.calls, "<tool_call>" in refused.text) == ([], False)
    assert ask(both, parallel=False).calls == [("get_weather", {"city": "Oslo"})]
    assert {name for name, _ in ask("What is 1 plus 2?", choice="get_weather", parallel=False).calls} == {"get_weather"}
    assert ask("Hello.", choice="required", parallel=False).end == "tool_calls"


def test_constrained_replies_validate_and_do_not_depend_on_speculation(url, dialect):
    drafted = accepted = finished = 0
    for seed, (schema, (temperature, thinking)) in enumerate(itertools.product(SCHEMAS, [(0, False), (1, True)])):
        fast, plain = (
            dialect(url, stream=speculation == "always").ask(
                f"Describe this function as JSON:\n\n{CODE}",
                schema=schema,
                thinking=thinking,
                temperature=temperature,
                seed=seed,
                speculation=speculation,
            )
            for speculation in ("always", "never")
        )
        assert (fast.reasoning, fast.text, bool(fast.reasoning)) == (plain.reasoning, plain.text, thinking)
        assert (plain.speculation["drafted"], bool(plain.speculation["reason"])) == (0, True)
        if fast.end == "stop":
            jsonschema.validate(json.loads(fast.text), schema)
            finished += 1
        drafted += fast.speculation["drafted"]
        accepted += fast.speculation["accepted"]
    assert finished >= 3
    assert 0 < accepted < drafted


def test_a_thinking_budget_closes_the_block_at_the_same_token(url):
    def ask(speculation, budget):
        body = question(CHAT, RENAME, temperature=0, max_tokens=40, speculation=speculation)
        return fetch(url, CHAT, {**body, "thinking": {"type": "enabled", "budget_tokens": budget}}).json

    free, fast, plain = (
        reply["choices"][0]["message"] for reply in (ask("auto", 30), ask("always", 2), ask("never", 2))
    )
    assert fast == plain
    assert fast["content"]
    assert 0 < len(fast["reasoning_content"]) < len(free["reasoning_content"])


def test_logprobs_are_the_same_streamed_plain_and_without_speculation(url, client):
    def ask(speculation, stream):
        settings = {"logprobs": True, "top_logprobs": 3, "temperature": 0.9, "seed": 5, "max_tokens": 40}
        body = question(CHAT, RENAME, **settings, stream=stream, reasoning_effort="none")
        return client.chat.completions.create(model="m", **body, extra_body={"speculation": speculation})

    choice = ask("never", stream=False).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(0 < sum(math.exp(top.logprob) for top in entry.top_logprobs) < 1.0001 for entry in entries)
    parts = [chunk.choices[0].logprobs for chunk in ask("always", stream=True)]
    assert [entry for part in parts if part for entry in part.content] == entries

    extra = {"top_logprobs": 3, "temperature": 0.9, "seed": 5}
    responses = Responses(url, stream=False)
    responses.ask(RENAME, thinking=False, max_tokens=40, **extra)
    assert [e["logprob"] for e in responses.history[-1]["content"][0]["logprobs"]] == [e.logprob for e in entries]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's view of Completions
@pytest.mark.parametrize("max_tokens", [0, 8])
def test_echo_scores_the_prompt(client, max_tokens):
    greedy = {"model": "m", "temperature": 0, "logprobs": 1}
    written = client.completions.create(**greedy, prompt="def add(", max_tokens=8).choices[0]
    body = {**greedy, "max_tokens": max_tokens, "echo": True}
    ids = client.completions.create(**body, prompt="def add(").choices[0].logprobs.token_ids[: -max_tokens or None]
    body["prompt"] = ids + written.logprobs.token_ids
    echo = client.completions.create(**body).choices[0]
    scores = echo.logprobs.token_logprobs
    assert echo.text.startswith("def add(" + written.text)
    assert (scores[0], len(scores)) == (None, len(ids) + 8 + max_tokens)
    # Prompts and decoding round differently.
    assert scores[len(ids) : len(ids) + 8] == pytest.approx(written.logprobs.token_logprobs, abs=0.1)
    assert all(
        echo.text.startswith(t, at) for t, at in zip(echo.logprobs.tokens, echo.logprobs.text_offset, strict=True)
    )
    chunks = [chunk.choices[0] for chunk in client.completions.create(**body, stream=True)]
    assert [score for chunk in chunks if chunk.logprobs for score in chunk.logprobs.token_logprobs] == scores


def test_a_reply_can_be_repeated_from_the_seed_it_reports(url):
    def complete(**fields):
        reply = fetch(url, COMPLETIONS, {"prompt": "def ", "max_tokens": 24, "temperature": 1.5, **fields}).json
        return reply["choices"][0]["text"], reply["seed"]

    text, seed = complete()
    assert complete(seed=seed)[0] == text != complete(seed=seed + 1)[0]


def test_logit_bias_and_ignore_eos(url):
    end = fetch(url, COMPLETIONS, {"prompt": "<|im_end|>", "max_tokens": 0, "echo": True, "logprobs": 0}).json
    body = {"prompt": "def", "max_tokens": 5, "logit_bias": {end["choices"][0]["logprobs"]["token_ids"][0]: 100}}
    assert fetch(url, COMPLETIONS, body).json["usage"]["completion_tokens"] == 1
    assert fetch(url, COMPLETIONS, {**body, "ignore_eos": True}).json["usage"]["completion_tokens"] == 5


def test_the_output_is_clamped_to_the_context(serve, pocket_gguf):
    small = serve(pocket_gguf, "--ctx", "64").url
    reply = fetch(small, COMPLETIONS, {"prompt": [300] * 50, "max_tokens": 32000, "ignore_eos": True}).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 64)
    assert fetch(small, COMPLETIONS, {"prompt": [300] * 64}).json["error"]["code"] == "context_length_exceeded"


def test_hanging_up_frees_the_engine(url):
    with begin(url, COMPLETIONS, {"prompt": "def", "ignore_eos": True}):
        wait_for(lambda: metrics(url)["outrider_requests_running"] == 1)
    wait_for(lambda: metrics(url)["outrider_requests_running"] == 0, seconds=5)


def test_metrics_agree_with_replies(url):
    def read():
        families = text_string_to_metric_families(fetch(url, "/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return lambda name: sum(sample.value for sample in samples if sample.name == f"outrider_{name}")

    before = read()
    answer = Messages(url, stream=False).ask(RENAME, speculation="always")
    expected = {
        "requests_total": 1,
        "time_to_first_token_seconds_count": 1,
        "time_per_token_seconds_count": 1,
        "generated_tokens_total": answer.output_tokens,
        "drafted_tokens_total": answer.speculation["drafted"],
        "accepted_tokens_total": answer.speculation["accepted"],
        "planner_choices_total": answer.speculation["rounds"],
    }
    after = read()
    assert {name: after(name) - before(name) for name in expected} == expected
    assert after("rated_drafts_total") > after("rated_drafts_right_total") > before("rated_drafts_right_total")


def rules(name, count):
    return "".join(f"{name} {i}: keep function number {i} short.\n" for i in range(count))


def test_regenerating_editing_and_starting_over_resume_and_say_the_same(url, serve, pocket_gguf):
    def ask(at, *questions):
        chat = Messages(at, stream=False, system=rules("Note", 30))
        return [chat.ask(text, max_tokens=16, temperature=0.8, seed=3) for text in questions][-1]

    first = ask(url, RENAME, "Explain it.")
    system_tokens = first.prompt_tokens - Messages(url, stream=False).ask(RENAME, max_tokens=1).prompt_tokens - 50
    for questions in [RENAME, "Explain it."], [RENAME, "Describe it."], ["Something else."]:
        warm = ask(url, *questions)
        assert warm.cached_tokens >= system_tokens - 64 > 0
    cold = ask(serve(pocket_gguf, "--ctx", "2048").url, "Something else.")
    assert (cold.cached_tokens, cold.reasoning, cold.text) == (0, warm.reasoning, warm.text)


def test_the_log_tells_where_a_prompt_parts_from_the_cache(serve, pocket_gguf):
    server = serve(pocket_gguf, "--ctx", "2048")
    for word in "One", "Two":
        prompt = rules("Secret", 15) + rules(word, 15)
        assert fetch(server.url, CHAT, question(CHAT, prompt, max_tokens=1)).status == 200
    assert "the prompt parts from a cached one at token" in server.log
    assert "Secret" not in server.log


def test_a_short_request_passes_a_long_prompt_whose_retry_resumes(url):
    body = question(CHAT, rules("Step", 400), max_tokens=1)
    answered = 'outrider_requests_total{api="chat",outcome="length"}'
    before = metrics(url).get(answered, 0)
    with begin(url, CHAT, body):
        wait_for(lambda: metrics(url)["outrider_requests_running"] == 1)
        check = fetch(url, MESSAGES, question(MESSAGES, "Is it safe?", max_tokens=2, stop_sequences=["</v>"]))
        assert (check.status, metrics(url).get(answered, 0)) == (200, before)
    wait_for(lambda: metrics(url)["outrider_requests_running"] == 0)
    assert fetch(url, CHAT, body).json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_a_long_tool_loop_reads_only_what_is_new(url):
    """The model was trained on 2,048 tokens and writes nonsense after 20,000, so the test supplies the calls."""
    chat = ChatCompletions(url, stream=True, tools=(ADD,), system=rules("Rule", 1400))
    previous = chat.ask("Add up the rules.", max_tokens=8)
    assert previous.prompt_tokens >= 20_000
    for turn in range(20):
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "add", "arguments": f'{{"a":{turn},"b":1}}'}}
        chat.history[-1] = {"role": "assistant", "reasoning_content": "One more.", "tool_calls": [call]}
        chat.history.append({"role": "tool", "tool_call_id": call["id"], "content": str(turn + 1)})
        ChatCompletions(url, stream=False).ask(f"Give turn {turn} a title:\n\n{CODE * 3}", max_tokens=4)
        answer = chat.next(max_tokens=8)
        new_tokens = answer.prompt_tokens - previous.prompt_tokens
        assert answer.prompt_tokens - answer.cached_tokens <= new_tokens + 64, f"turn {turn}"
        previous = answer
