"""Several choices and prompts in one request, the forms of an answer, and what benchmark tools send."""

import json
import re

import openai
import pytest
from wire import CHAT, CHAT_ROUTES, COMPLETIONS, MESSAGES, RESPONSES, begin, fetch, question, wait_for

ASK = [{"role": "user", "content": "What is 238 plus 71?"}]
LONG = [{"role": "system", "content": "Be helpful. " * 60}, *ASK]
NO_THINKING = {"thinking": {"type": "disabled"}}


@pytest.fixture(scope="module")
def url(serve, pocket_gguf):
    """The queue is shorter than some of these requests."""
    flags = ["--ctx", "1024", "--threads", "1", "--draft-tokens", "3", "--max-requests", "3", "--max-waiting", "1"]
    return serve(pocket_gguf, *flags).url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="any", max_retries=0)


def said(choice):
    return choice.message.content, getattr(choice.message, "reasoning_content", None), choice.finish_reason


def test_each_choice_is_the_reply_to_its_own_seed(client):
    ask = {"model": "any", "messages": ASK, "temperature": 2, "max_tokens": 8, "logprobs": True}
    reply = client.chat.completions.create(**ask, n=6, seed=10, extra_body={"speculation": "always"})
    alone = [client.chat.completions.create(**ask, seed=10 + i, extra_body={"speculation": "never"}) for i in range(6)]
    assert [(choice.index, choice.seed) for choice in reply.choices] == [(i, 10 + i) for i in range(6)]
    assert [(said(c), c.logprobs) for c in reply.choices] == [
        (said(r.choices[0]), r.choices[0].logprobs) for r in alone
    ]
    assert len({said(choice) for choice in reply.choices}) > 1
    assert (reply.seed, reply.usage.prompt_tokens) == (10, alone[0].usage.prompt_tokens)
    assert reply.usage.completion_tokens == sum(r.usage.completion_tokens for r in alone)

    streamed = client.chat.completions.create(**ask, n=6, seed=10, stream=True, stream_options={"include_usage": True})
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(streamed)
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert list(map(said, state.current_completion_snapshot.choices)) == list(map(said, reply.choices))
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert (chunks[-1].usage.total_tokens, len({chunk.id for chunk in chunks})) == (reply.usage.total_tokens, 1)


def test_choices_share_their_prompt(url, client):
    def prefilled():
        text = fetch(url, "/metrics").text
        total, cached = (
            float(re.search(rf"\noutrider_{k}_tokens_total\S* (\S+)", text)[1]) for k in ("prompt", "cached")
        )
        return total - cached

    before = prefilled()
    usage = client.chat.completions.create(model="any", messages=LONG, n=4, max_tokens=2).usage
    assert (usage.prompt_tokens > 192, usage.prompt_tokens_details.cached_tokens) == (True, 0)
    assert prefilled() - before <= usage.prompt_tokens + 3 * 64


def test_a_batch_is_scored_as_its_prompts_are_alone(url, client):
    """This is lm-evaluation-harness's request for log-likelihoods."""
    texts = ["The sum is", "What is 2 plus 2? It is", "a", "Hello there", "One, two"]
    prompts = [fetch(url, "/tokenize", {"prompt": text, "add_special_tokens": False}).json["tokens"] for text in texts]
    ask = {"model": "any", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    batch = client.completions.create(prompt=prompts, **ask)
    alone = [client.completions.create(prompt=text, **ask).choices[0] for text in texts]
    assert [(c.index, c.text, c.logprobs) for c in batch.choices] == [
        (i, c.text, c.logprobs) for i, c in enumerate(alone)
    ]
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (sum(map(len, prompts)), 5)


def test_a_score_has_an_entry_for_a_stop_token(url, client):
    """Scorers drop the last entry, taking it for the generated token's."""
    prompt = fetch(url, "/tokenize", {"prompt": "The sum is"}).json["tokens"]
    (end,) = fetch(url, "/tokenize", {"prompt": "<|im_end|>"}).json["tokens"]
    ask = {"model": "any", "max_tokens": 1, "logprobs": 1, "echo": True, "logit_bias": {end: 100}}
    (choice,) = client.completions.create(prompt=prompt, **ask).choices
    assert (choice.text, choice.logprobs.token_ids) == ("The sum is", [*prompt, end])


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_ordered_by_prompt(scripted, stream):
    """With nothing scripted, a reply repeats its prompt."""
    prompts = [f"prompt {i} ends" for i in range(50)]
    client = openai.OpenAI(base_url=scripted.url + "/v1", api_key="any")
    reply = client.completions.create(model="any", prompt=prompts, n=3, seed=5, stop=" ends", stream=stream)
    texts, seeds = [""] * 150, {}
    for part in reply if stream else [reply]:
        for choice in part.choices:
            assert choice.index not in seeds
            texts[choice.index] += choice.text
            if choice.finish_reason:
                seeds[choice.index] = choice.seed
    assert texts == [f"prompt {i // 3}" for i in range(150)]
    assert seeds == {i: 5 + i % 3 for i in range(150)}


def test_every_choice_has_the_requests_settings(scripted):
    before = len(scripted.recorded("submit"))
    for _ in range(4):
        scripted.say("ok")
    fields = {"n": 2, "top_k": 3, "max_tokens": 9, "cache_salt": "s", "speculation": "never", "regex": "ok"}
    assert scripted.fetch(COMPLETIONS, {"prompt": ["a", "a"], **fields}).status == 200
    first, *others = (entry | {"seed": 0} for entry in scripted.recorded("submit")[before:])
    assert (others, first["constrained"], first["top_k"]) == ([first] * 3, True, 3)


def test_hanging_up_cancels_every_choice(scripted):
    submitted, cancelled = len(scripted.recorded("submit")), len(scripted.recorded("cancel"))
    for _ in range(70):
        scripted.say("more ", endless=True, delay_ms=500)
    with begin(scripted.url, CHAT, question(CHAT, n=70)):
        wait_for(lambda: len(scripted.recorded("submit")) == submitted + 64)
    wait_for(lambda: len(scripted.recorded("cancel")) == cancelled + 64)
    assert len(scripted.recorded("submit")) == submitted + 64


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_that_fails_ends_the_others(scripted, stream):
    cancelled = len(scripted.recorded("cancel"))
    scripted.say("more ", endless=True, delay_ms=50)
    scripted.say("a", failure="no memory")
    reply = scripted.fetch(CHAT, question(CHAT, n=2, stream=stream))
    assert (reply.status, "[DONE]" in reply.text) == (200 if stream else 500, False)
    assert (reply.events[-1] if stream else reply.json)["error"]["message"] == "no memory"
    wait_for(lambda: len(scripted.recorded("cancel")) == cancelled + 1)


def test_limits_of_choices(scripted):
    for fields in [{"n": 128, "best_of": 128}, {"n_cmpl": 2, "prompt": ["a"] * 512}]:
        assert len(scripted.fetch(COMPLETIONS, {"prompt": "a", **fields}).json["choices"]) in (128, 1024)
    for route, fields, words in [
        (CHAT, {"n": 129}, "n must be from 1 to 128"),
        (CHAT, {"n": 0}, "n must be from 1 to 128"),
        (RESPONSES, {"n": 2}, "n is not supported"),
        (MESSAGES, {"n": 2}, "n is not supported"),
        (COMPLETIONS, {"prompt": ["a"] * 513, "n": 2}, "1024"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt[1] must not be empty"),
        (COMPLETIONS, {"prompt": ["a", [5] * 2**17], "stream": True}, "maximum context length"),
    ]:
        reply = scripted.fetch(route, question(route) | fields)
        assert (reply.status, words in reply.message) == (400, True), reply.text


def test_ignore_eos_gives_a_benchmark_its_length(client):
    """aiperf sends these, and counts the text that arrives."""
    ask = {"model": "any", "messages": ASK, "max_completion_tokens": 70, "temperature": 0, "logprobs": True}
    assert client.chat.completions.create(**ask).choices[0].finish_reason == "stop"
    for extra in [{}, {"thinking_budget_tokens": 2}, {"min_tokens": 70}]:
        chunks = list(client.chat.completions.create(**ask, stream=True, extra_body={"ignore_eos": True, **extra}))
        assert (chunks[-1].usage.completion_tokens, chunks[-1].choices[0].finish_reason) == (70, "length")
        assert sum(len(c.choices[0].logprobs.content) for c in chunks if c.choices[0].logprobs) > 40


def test_timings_have_llama_cpps_keys(url):
    for cached in [False, True]:
        reply = fetch(url, CHAT, {"messages": LONG, "max_tokens": 9, "cache_salt": "t", "speculation": "always"}).json
        timings, usage = reply["timings"], reply["usage"]
        assert (timings["cache_n"] > 0, timings["cache_n"] + timings["prompt_n"]) == (cached, usage["prompt_tokens"])
        assert timings["predicted_n"] == usage["completion_tokens"]
        for phase, own, tokens in [("prompt", "prompt", 0), ("predicted", "decode", -1)]:
            tokens += timings[f"{phase}_n"]
            assert timings[f"{phase}_ms"] == pytest.approx(1000 * timings[f"{own}_seconds"])
            assert timings[f"{phase}_per_second"] == pytest.approx(tokens / timings[f"{own}_seconds"])
            assert timings[f"{phase}_per_token_ms"] == pytest.approx(timings[f"{phase}_ms"] / tokens)
        assert timings["draft_n"] == reply["speculation"]["drafted"] > 0
        assert timings["draft_n_accepted"] == reply["speculation"]["accepted"]


FORMS = [
    *({name: "7[1]"} for name in ["regex", "guided_regex"]),
    *({name: 'root ::= "7" [1]'} for name in ["grammar", "ebnf", "guided_grammar"]),
    *({"structured_outputs": form} for form in [{"regex": "71"}, {"choice": ["71"]}, {"grammar": 'root ::= "71"'}]),
    {"guided_choice": ["71"], "structured_outputs": {"choice": ["71"], "regex": None}},
    {"guided_json": {"const": 71}},
]


@pytest.mark.parametrize("fields", FORMS)
def test_every_name_for_a_form(client, fields):
    chat = client.chat.completions.create(model="any", messages=ASK, extra_body=fields | NO_THINKING)
    text = client.completions.create(model="any", prompt=["a", "b"], n=2, extra_body=fields)
    assert [chat.choices[0].message.content, *(choice.text for choice in text.choices)] == ["71"] * 5


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": r"\n238 plus \d\d is [0-9]{3}\. "},
        {"grammar": 'root ::= "\\n238 plus " digit{2} " is " digit digit digit ". "\ndigit ::= [0-9]'},
        {"guided_choice": ["\n238 plus 71 is 309. ", "\n238 plus 17 is 255. "]},
    ],
)
def test_a_form_holds_after_free_thinking_with_and_without_drafts(client, fields):
    ask = {"model": "any", "messages": ASK, "n": 2, "seed": 3, "temperature": 1, "max_tokens": 90, "logprobs": True}
    drafted, plain = (
        client.chat.completions.create(**ask, extra_body={"speculation": mode, "thinking_budget": 12, **fields})
        for mode in ("always", "never")
    )
    assert drafted.choices == plain.choices
    assert drafted.speculation["accepted"] > 0
    for choice in plain.choices:
        assert re.fullmatch(r"\n238 plus \d\d is \d{3}\. ", choice.message.content)
        assert (bool(choice.message.reasoning_content), choice.finish_reason) == (True, "stop")


@pytest.mark.parametrize("route", [*CHAT_ROUTES, COMPLETIONS])
def test_forms_on_every_route(url, route):
    assert "ja, gern" in json.dumps(fetch(url, route, question(route, guided_choice=["ja, gern"], **NO_THINKING)).json)
    for fields, words in [
        ({"regex": "a", "grammar": 'root ::= "a"'}, "grammar cannot be used with another"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "regex cannot be used with another"),
        ({"guided_choice": [1]}, "guided_choice[0] must be a string"),
        ({"regex": r"(a)\1"}, "the regex cannot be enforced with a backreference"),
        ({"grammar": "root ::= a"}, "the grammar cannot be enforced: it has no rule named a"),
    ]:
        reply = fetch(url, route, question(route, **fields))
        assert (reply.status, words in reply.message) == (400, True), reply.text
