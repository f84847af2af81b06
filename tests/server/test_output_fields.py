"""The fields by which other servers change the output, and a request's limits."""

import json

import pytest
from sdk_chats import ADD
from wire import CHAT, CHAT_ROUTES, COMPLETIONS, MESSAGES, RESPONSES, fetch, question

ROUTES = [*CHAT_ROUTES, COMPLETIONS]
HI, OK = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}
NO_THINKING = {"thinking": {"type": "disabled"}}

# The defaults in the sources of llama.cpp's server (llama-cpp-python 0.3.38), vLLM 0.36 and SGLang 1.0.1, and the
# values of Ollama's options that do nothing.
DEFAULTS = {
    "llama.cpp": """{
        "n_predict": -1, "n_indent": 0, "n_keep": 0, "n_discard": 0, "n_cmpl": 1, "t_max_predict_ms": -1,
        "top_n_sigma": -1, "xtc_probability": 0, "xtc_threshold": 0.1, "typical_p": 1, "dynatemp_range": 0,
        "dynatemp_exponent": 1, "repeat_last_n": 64, "repeat_penalty": 1, "dry_multiplier": 0, "dry_base": 1.75,
        "dry_allowed_length": 2, "dry_penalty_last_n": 64, "dry_sequence_breakers": [":"], "mirostat": 0,
        "mirostat_tau": 5, "mirostat_eta": 0.1, "adaptive_target": -1, "adaptive_decay": 0.9, "seed": -1, "n_probs": 0,
        "min_keep": 0, "post_sampling_probs": false, "lora": [], "grammar": "", "grammar_lazy": false,
        "grammar_triggers": [], "preserved_tokens": [], "reasoning_format": "auto", "reasoning_budget_tokens": -1,
        "thinking_budget_tokens": -1, "reasoning_budget_message": "", "logit_bias": [], "ignore_eos": false,
        "cache_prompt": true, "return_tokens": false, "response_fields": [], "timings_per_token": true,
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}""",
    "vLLM": """{
        "n": 1, "stop": [], "include_reasoning": true, "use_beam_search": false, "length_penalty": 1.0,
        "stop_token_ids": [], "include_stop_str_in_output": false, "min_tokens": 0, "skip_special_tokens": true,
        "spaces_between_special_tokens": true, "truncate_prompt_tokens": null, "prompt_logprobs": null,
        "allowed_token_ids": null, "bad_words": [], "echo": false, "add_generation_prompt": true, "priority": 0,
        "continue_final_message": false, "add_special_tokens": false, "structured_outputs": null}""",
    "SGLang": """{
        "return_hidden_states": false, "return_routed_experts": false, "return_token_ids": false, "regex": null,
        "no_stop_trim": false, "separate_reasoning": true, "stream_reasoning": true, "custom_params": null}""",
    "Ollama": """{"format": "", "raw": false, "keep_alive": "5m", "options": {
        "num_ctx": 4096, "num_predict": -2, "tfs_z": 1, "typical_p": 1, "mirostat": 0, "penalize_newline": false}}""",
}
ASKING = """{
    "n_indent": 2, "t_max_predict_ms": 5, "top_n_sigma": 1, "xtc_probability": 0.5, "typical_p": 0.9,
    "dynatemp_range": 1, "dry_multiplier": 0.8, "mirostat": 2, "adaptive_target": 0, "n_probs": 2, "min_keep": 5,
    "lora": [{"id": 0}], "grammar_lazy": true, "reasoning_format": "none", "reasoning_budget_message": "Enough.",
    "samplers": "pk", "use_beam_search": true, "length_penalty": 2, "skip_special_tokens": false, "tfs_z": 0.9,
    "truncate_prompt_tokens": 5, "prompt_logprobs": 0, "documents": [{}], "chat_template": "x", "vllm_xargs": {"a": 1},
    "structured_outputs": {"structural_tag": "a"}, "best_of": 2, "repetition_detection": {"min_count": 2},
    "stop_regex": "a", "lora_path": "a", "custom_logit_processor": "a", "input_ids": [1],
    "separate_reasoning": false, "template": "x", "context": [1], "options": {"mirostat": 1}, "structured": {"a": 1}}"""


@pytest.mark.parametrize("route", ROUTES)
def test_other_servers_defaults_change_nothing(scripted, route):
    plain = scripted.submit(route, question(route))
    for fields in DEFAULTS.values():
        assert scripted.submit(route, question(route, **json.loads(fields))) | {"seed": plain["seed"]} == plain


@pytest.mark.parametrize("route", ROUTES)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, route):
    for name, value in json.loads(ASKING).items():
        reply = scripted.fetch(route, question(route, **{name: value}))
        assert (reply.status, reply.message.startswith(name)) == (400, True), name
    assert "repeat_last_n" in scripted.fetch(route, question(route, repeat_last_n=64, repeat_penalty=1.1)).message


@pytest.mark.parametrize("fields", [{"thinking_token_budget": 5}, {"system": "x"}])
def test_completions_refuses_what_needs_a_chat(scripted, fields):
    assert scripted.fetch(COMPLETIONS, question(COMPLETIONS, **fields)).message.startswith(*fields)


@pytest.mark.parametrize("route", ROUTES)
def test_every_name_for_the_cap(scripted, route):
    for name in ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens"]:
        for cap in [-1, 0, 2]:
            assert scripted.submit(route, question(route, **{name: cap}))["max_tokens"] == cap
    assert scripted.submit(route, question(route, prompt_cache_options={"prewarm": True}))["max_tokens"] == 0


def test_other_spellings_of_sampling(scripted):
    def asked(**fields):
        return scripted.submit(CHAT, question(CHAT, **fields))

    options = asked(options={"temperature": 2, "top_k": 3, "seed": 4, "num_predict": 5, "repeat_penalty": 1.5})
    assert [options[k] for k in ("temperature", "top_k", "seed", "max_tokens", "repetition_penalty")] == [
        2,
        3,
        4,
        5,
        1.5,
    ]
    assert asked(repeat_last_n=0, repeat_penalty=1.5)["repetition_penalty"] == 1
    assert asked(repeat_last_n=-1, repeat_penalty=1.5)["repetition_penalty"] == 1.5
    assert (asked(samplers="t")["top_k"], asked(samplers=["top_k"])["temperature"]) == (0, 1)
    (letter,) = scripted.submit(COMPLETIONS, {"prompt": "a"})["tokens"]
    first, second = asked(logit_bias=[["a", 2], [7, False]])["logit_bias"]
    assert (first, second[0], second[1] < -1e6) == ([letter, 2], 7, True)


def test_what_the_reply_keeps_and_hides(scripted):
    scripted.say("Hm.\n</think>\n\none two three")
    fields = {"stop": "two", "include_stop_str_in_output": True, "include_reasoning": False}
    message = scripted.fetch(CHAT, question(CHAT, **fields)).json["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "one two"}


def test_whether_a_last_message_is_continued(scripted):
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert scripted.submit(CHAT, {"messages": [HI, OK], **continued})["prompt"].endswith("ok")
    assert scripted.submit(CHAT, {"messages": [HI, OK], "continue_final_message": False})["prompt"].endswith(
        "<think>\n"
    )
    assert "continue_final_message" in scripted.fetch(CHAT, question(CHAT, **continued)).message


def tools(count):
    return {"tools": [{"name": "f"}] * count}


@pytest.mark.parametrize(
    ("limit", "fields", "words"),
    [
        (1023, lambda n: {f"hint{i}": 1 for i in range(n)}, "1024 fields"),
        (1024, lambda n: {"options": {f"hint{i}": 1 for i in range(n)}}, "1024 fields"),
        (4096, lambda n: {"cache_salt": "s" * n}, "cache_salt"),
        (1024, lambda n: {"stop_token_ids": [5] * n}, "stop_token_ids"),
        (65536, lambda n: {"bad_words": ["a" * n]}, "bad_words"),
        (512, lambda n: {"bad_words": ["qzj xq"] * n}, "bad_words"),
        (65536, lambda n: {"logit_bias": {"a" * n: 1}}, "logit_bias"),
        (64, lambda n: {"no_repeat_ngram_size": n}, "no_repeat_ngram_size"),
        (64, lambda n: {"stop": ["x"] * n}, "stop"),
        (4096, lambda n: {"stop": "x" * n}, "stop"),
        (32768, tools, "32768"),
        (256, lambda n: {"tools": [{"name": "f" * n}]}, "256 bytes"),
        (256, lambda n: {"tools": [{"type": "namespace", "name": "f" * n, "tools": []}]}, "256 bytes"),
    ],
)
def test_both_sides_of_a_limit(scripted, limit, fields, words):
    scripted.submit(CHAT, question(CHAT, **fields(limit)))
    reply = scripted.fetch(CHAT, question(CHAT, **fields(limit + 1)))
    assert (reply.status, words in reply.message) == (400, True)


def huge_requests(text):
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": text}}
    yield {"system": text}
    yield {"tools": [{"name": "f", "description": text, "input_schema": {}}]}
    yield {"tools": [{"name": "f", "input_schema": {"enum": [text[:30]] * 900_000}}]}
    yield {"output_config": {"format": {"type": "json_schema", "schema": {"description": text}}}}
    for content in [text, [call], [{"type": "thinking", "thinking": text}, call | {"input": {}}]]:
        yield {"messages": [HI, {"role": "assistant", "content": content}]}
    yield {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [{"row": text}]}]}]}
    yield {"messages": [{"role": "user", "content": "-" * len(text)}]}
    yield {"messages": [{"role": "user", "content": ""}] * 300_000}


@pytest.mark.parametrize("route", [MESSAGES, MESSAGES + "/count_tokens"])
def test_oversized_input_is_refused_quickly_whichever_field_holds_it(scripted, build_dir, route):
    sanitised = "OUTRIDER_SANITIZE:STRING=\n" not in (build_dir / "CMakeCache.txt").read_text()

    def seconds(fields):
        before = scripted.cpu_seconds()
        reply = scripted.fetch(route, question(MESSAGES) | fields)
        assert (reply.status, reply.message[:18]) == (400, "prompt is too long")
        return scripted.cpu_seconds() - before

    for number, fields in enumerate(huge_requests("def f(x): return x + 1; " * 1_250_000)):
        # On a busy machine even the CPU's time varies, so a slow try is repeated.
        assert any(seconds(fields) < 1 or sanitised for _ in range(3)), number


def test_a_prompt_a_little_too_long_is_still_counted(scripted):
    counted = scripted.fetch(MESSAGES + "/count_tokens", question(MESSAGES, "1" * 200_000)).json["input_tokens"]
    assert counted == 200_000 + scripted.fetch(MESSAGES + "/count_tokens", question(MESSAGES, "")).json["input_tokens"]


@pytest.fixture(scope="module")
def url(serve, pocket_gguf):
    return serve(pocket_gguf, "--ctx", "1024", "--threads", "1", "--draft-tokens", "3").url


def chat(url, text="What is 238 plus 71?", **fields):
    fields = {"tools": [{"type": "function", "function": ADD}], "temperature": 0, "max_tokens": 60} | fields
    reply = fetch(url, CHAT, question(CHAT, text, **fields))
    assert reply.status == 200, reply.text
    return reply.json


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget_tokens": 2},
        {"reasoning_budget_tokens": 2},
        {"thinking_token_budget": 2},
        {"reasoning": {"max_tokens": 2}},
        {"chat_template_kwargs": {"thinking_budget": 2}},
    ],
)
def test_every_name_for_the_thinking_budget(url, fields):
    assert chat(url, **fields)["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3  # with the closing tag


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"const": 71}},
        {"json_schema": '{"const": 71}'},
        {"guided_json": {"const": 71}},
        {"structured_outputs": {"json": {"const": 71}}},
        {"format": {"const": 71}},
    ],
)
def test_every_name_for_a_schema(url, fields):
    assert chat(url, tools=[], **NO_THINKING, **fields)["choices"][0]["message"]["content"] == "71"


def test_rules_about_tokens_hold_with_and_without_drafts(url):
    def thought(**fields):
        drafted, plain = (chat(url, logprobs=True, speculation=mode, **fields) for mode in ("always", "never"))
        assert drafted["choices"][0]["logprobs"] == plain["choices"][0]["logprobs"]
        totals.append(drafted["speculation"])
        return plain["choices"][0]["message"].get("reasoning_content", ""), plain

    totals = []
    text, usual = thought()
    ids = [entry["id"] for entry in usual["choices"][0]["logprobs"]["reasoning_content"]]
    length = usual["usage"]["completion_tokens"]
    assert (text, length < 55) == ("I need the add tool.", True)
    assert thought(stop_token_ids=[ids[2]])[0] == "I need"
    assert "the add" not in thought(bad_words=["the add"])[0]
    assert thought(allowed_token_ids=ids[:1], max_tokens=3)[0] == "III"
    assert thought(ignore_eos=True)[1]["usage"]["completion_tokens"] == 60
    assert thought(min_tokens=length - 1)[1]["usage"]["completion_tokens"] == length
    assert thought(min_tokens=length)[1]["usage"]["completion_tokens"] > length
    assert 0 < sum(t["accepted"] for t in totals) < sum(t["drafted"] for t in totals)


@pytest.mark.parametrize("route", ROUTES)
def test_a_cap_of_zero_fills_the_cache_and_a_salt_keeps_it_apart(url, route):
    def usage(**fields):
        reply = fetch(url, route, question(route, route * 30, **fields)).json["usage"]
        details = reply.get("input_tokens_details" if route == RESPONSES else "prompt_tokens_details", {})
        cached = details.get("cached_tokens", reply.get("cache_read_input_tokens"))
        return reply.get("output_tokens", reply.get("completion_tokens")), cached > 0

    assert usage(max_tokens=0, cache_salt=route) == (0, False)
    assert usage(max_tokens=1, cache_salt=route) == (1, True)
    assert usage(max_tokens=1, cache_salt=route + "2") == (1, False)
    assert usage(max_tokens=1) == (1, False)
