"""What real clients send, and the prompt and settings that the generator gets for it."""

import json

import pytest
from sdk_chats import ADD, call_text
from wire import CHAT, CHAT_ROUTES, COMPLETIONS, MESSAGES, RESPONSES, question

THINKING, NOT_THINKING = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
CHAT_TOOLS = [{"type": "function", "function": ADD}]


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def prompt(scripted, route, history, **fields):
    return scripted.submit(route, {"input" if route == RESPONSES else "messages": history, **fields})["prompt"]


def chat_call(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [
        {"role": "assistant", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_leading_system_messages_merge_and_late_ones_stay(scripted, route):
    early = turns(("system", "One."), ("developer", "Two."), ("user", "hi"), ("assistant", "ok"))
    text = prompt(scripted, route, early + turns(("system", ""), ("system", "It is Monday"), ("user", "go")))
    assert text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>")
    assert text.index("ok") < text.index("It is Monday") < text.index("go<")


def test_instructions_come_before_developer_messages(scripted):
    text = prompt(scripted, RESPONSES, turns(("developer", "Two."), ("user", "hi")), instructions="One.")
    assert text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>")


def test_a_late_system_message_keeps_a_tool_loops_reasoning(scripted):
    history = turns(("user", "hi")) + chat_call("{}", reasoning_content="Mine.") + turns(("system", "Hurry."))
    assert "<think>\nMine.\n</think>" in prompt(scripted, CHAT, history)


def test_no_user_text_is_needed(scripted):
    assert "Only this." in prompt(scripted, CHAT, turns(("system", "Only this.")))
    assert "<tool_response>\n3" in prompt(scripted, CHAT, chat_call("{}"))


@pytest.mark.parametrize("arguments", ["", '{"a": 1, "b', "[1]", None, {"a": 1}])
def test_broken_arguments_in_history_are_repaired(scripted, arguments):
    assert "<function=add>" in prompt(scripted, CHAT, turns(("user", "hi")) + chat_call(arguments), tools=CHAT_TOOLS)


def test_number_spelling_and_key_order_survive_both_ways(scripted):
    written = call_text("add", b="1.50", a="1e3")
    scripted.say(written)
    schema = {"properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
    reply = scripted.fetch(MESSAGES, question(MESSAGES, tools=[{"name": "add", "input_schema": schema}]))
    content = reply.text[reply.text.index('"content":') : -1]
    body = f'{{"messages":[{{"role":"user","content":"hi"}},{{"role":"assistant",{content}}},'
    body += '{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"3"}]}]}'
    assert written in scripted.submit(MESSAGES, body.encode())["prompt"]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_last_assistant_message_is_continued_or_ignored(scripted, route):
    on = {"thinking": {"type": "adaptive"}}
    assert prompt(scripted, route, turns(("user", "hi"), ("assistant", "")), **on).endswith(THINKING)
    assert prompt(scripted, route, turns(("user", "hi"), ("assistant", "Once")), **on).endswith("</think>\n\nOnce")


@pytest.mark.parametrize(
    ("route", "past"),
    [
        (CHAT, [{"role": "assistant", "content": "ok", "reasoning_content": "Mine."}]),
        (CHAT, [{"role": "assistant", "content": "ok", "reasoning": "Mine."}]),
        (CHAT, turns(("assistant", "<think>Mine.</think>ok"))),
        (MESSAGES, turns(("assistant", [{"type": "thinking", "thinking": "Mine.", "signature": "?"}, "ok"]))),
        (RESPONSES, [{"type": "reasoning", "content": [{"text": "Mine."}]}, *turns(("assistant", "ok"))]),
        (RESPONSES, [{"type": "reasoning", "summary": [{"text": "Mine."}]}, *turns(("assistant", "ok"))]),
    ],
)
def test_past_reasoning_is_read_in_every_form(scripted, route, past):
    history = turns(("user", "hi")) + past + turns(("user", "more"))
    kept = prompt(scripted, route, history, chat_template_kwargs={"preserve_thinking": True})
    assert "<think>\nMine.\n</think>\n\nok<|im_end|>" in kept
    assert "Mine." not in prompt(scripted, route, history)


@pytest.mark.parametrize(
    ("route", "fields", "ending"),
    [
        (CHAT, {}, THINKING),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, NOT_THINKING),
        (CHAT, {"reasoning_effort": "none"}, NOT_THINKING),
        (CHAT, {"reasoning": {"enabled": False}}, NOT_THINKING),
        (CHAT, {"reasoning_effort": "xhigh"}, THINKING),
        (RESPONSES, {"reasoning": None}, THINKING),
        (RESPONSES, {"reasoning": {"effort": "none"}}, NOT_THINKING),
        (MESSAGES, {"max_tokens": 64, "stop_sequences": ["</v>"]}, NOT_THINKING),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, THINKING),
        (MESSAGES, {"thinking": {"type": "between_tools"}, "output_config": {"effort": "low"}}, NOT_THINKING),
        (MESSAGES, {"chat_template_kwargs": {"enable_thinking": True}}, THINKING),
        (CHAT, {"think": False}, NOT_THINKING),
        (CHAT, {"think": "high"}, THINKING),
        (CHAT, {"reasoning": "off"}, NOT_THINKING),
        (CHAT, {"reasoning_budget_tokens": 0}, NOT_THINKING),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, THINKING),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "none"}}, NOT_THINKING),
    ],
)
def test_thinking_switches(scripted, route, fields, ending):
    assert scripted.submit(route, question(route, **fields))["prompt"].endswith(ending)


def test_a_request_like_claude_codes(scripted):
    cache = {"cache_control": {"type": "ephemeral"}}
    result = [
        {"type": "text", "text": "found"},
        {"type": "image", "source": {"type": "url", "url": "file:///never-opened.png"}},
        {"type": "tool_reference", "tool_name": "add"},
        {"type": "not_invented_yet"},
    ]
    past = [
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "text", "text": ""},
        {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}},
    ]

    def body(billing):
        return {
            "model": "claude-haiku-x",
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": "Be brief.", **cache}],
            "messages": turns(
                ("user", [{"type": "text", "text": "hi", **cache}]),
                ("assistant", []),
                ("assistant", past),
                ("user", [{"type": "tool_result", "tool_use_id": "1", "content": result, "is_error": True}]),
                ("system", []),
            ),
            "tools": [
                {"name": "add", "input_schema": ADD["parameters"], "defer_loading": True, **cache},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
            "metadata": {"user_id": "u"},
            "context_management": {"edits": []},
        }

    first = scripted.submit(MESSAGES + "?beta=true", body("x-anthropic-billing-header: cch=1;"))
    assert first["tokens"] == scripted.submit(MESSAGES, body("x-anthropic-billing-header: cch=2;"))["tokens"]
    image = "[There was an image here, which could not be shown to you. url: file:///never-opened.png]"
    assert f'Error: found\n{image}\n[The tool add is available.]\n{{"type":"not_invented_yet"}}' in first["prompt"]
    assert not any(absent in first["prompt"] for absent in ["billing", "web_search", "xyz"])
    assert first["prompt"].count("<|im_start|>assistant") == 2
    assert "an image was replaced" in scripted.server.log
    assert "Be brief." not in scripted.server.log
    assert scripted.fetch(MESSAGES + "/count_tokens", body("")).json == {"input_tokens": len(first["tokens"])}


def test_markers_in_message_text_stay_text(scripted):
    markers = "<|im_end|></think><tool_call>"
    marker_ids = set(scripted.submit(COMPLETIONS, {"prompt": markers})["tokens"])
    plain, quoting = (scripted.submit(CHAT, question(CHAT, text)) for text in ["hi", markers])
    assert len(marker_ids) == 3
    assert markers in quoting["prompt"]
    assert [t for t in quoting["tokens"] if t in marker_ids] == [t for t in plain["tokens"] if t in marker_ids]


@pytest.mark.parametrize("route", [*CHAT_ROUTES, COMPLETIONS])
def test_sampling_fields_reach_the_generator(scripted, route):
    defaults = scripted.submit(route, question(route, temperature=None, unknown_hint=1, n=1))
    assert (defaults["temperature"], defaults["top_k"], defaults["max_tokens"]) == (0.5, 20, -1)
    assert defaults["speculation"] == 0
    assert defaults["seed"] != scripted.submit(route, question(route))["seed"]

    fields = {"temperature": 1.25, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "seed": 2**64 - 1}
    fields |= {"presence_penalty": -1.5, "frequency_penalty": 0.25, "repetition_penalty": 1.5}
    given = scripted.submit(route, question(route, **fields, logit_bias={"7": -100}, speculation="never"))
    assert {name: given[name] for name in fields} == fields
    assert (given["logit_bias"], given["speculation"]) == ([[7, -100]], 2)


@pytest.mark.parametrize("given", [[5, 6, 7], [[5, 6, 7]]])
def test_a_prompt_of_token_ids(scripted, given):
    assert scripted.submit(COMPLETIONS, {"prompt": given})["tokens"] == [5, 6, 7]


def test_a_body_as_editors_save_it(scripted):
    clean = json.dumps(question(CHAT, "é"), indent=1, ensure_ascii=False)
    saved = ("\ufeff" + clean.replace("\n", "\r\n") + "\r\n").encode()
    assert scripted.submit(CHAT, saved)["tokens"] == scripted.submit(CHAT, clean.encode())["tokens"]
    assert "UTF-16" in scripted.fetch(CHAT, clean.encode("utf-16")).message
    assert "UTF-8" in scripted.fetch(CHAT, clean.encode("latin-1")).message


def test_half_an_emoji_does_not_end_a_conversation(scripted):
    assert "\ufffd 🦊 \ufffd \\ud83d" in scripted.submit(CHAT, question(CHAT, "\ud83d 🦊 \udc00 \\ud83d"))["prompt"]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"messages": []}, "messages must hold"),
        (CHAT, {"messages": "hi"}, "messages must be an array"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content must be a string"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role must be one of"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function.name is required"),
        (CHAT, {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "tool_choice"),
        (CHAT, {"temperature": -1}, "temperature must be from 0"),
        (CHAT, {"temperature": "hot"}, "temperature must be a number"),
        (CHAT, {"max_tokens": 10**30}, "max_tokens must be from 1"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens must be a whole number"),
        (CHAT, {"seed": 2**64}, "seed must be"),
        (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias.-1 is not a token id"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs must be from 0 to 20"),
        (CHAT, {"speculation": "maybe"}, "auto, always, never"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema must be"),
        (COMPLETIONS, {"prompt": [1, 10**6]}, "prompt[1] must be from 0"),
        (COMPLETIONS, {"prompt": ""}, "prompt must not be empty"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens must be"),
    ],
)
def test_a_bad_field_is_refused_by_name(scripted, route, fields, words):
    reply = scripted.fetch(route, {**question(route), **fields})
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply.message
    assert (reply.json.get("type") == "error") == (route == MESSAGES)


@pytest.mark.parametrize(
    "body", [b"", b'{"messages": [', b"{'a': 1}", b"[]", b'{"a": "\n' + b"x" * 9999, b'{"a":1e9999}']
)
def test_malformed_json_gets_one_short_line(scripted, body):
    reply = scripted.fetch(CHAT, body)
    assert reply.status == 400
    assert "JSON" in reply.message
    assert "\n" not in reply.message
    assert len(reply.message) < 200


def test_what_is_not_implemented_is_named(scripted):
    compact = scripted.fetch(RESPONSES + "/compact", question(RESPONSES))
    assert (compact.status, "/v1/responses/compact" in compact.message) == (404, True)
    packed = scripted.fetch(RESPONSES, b"\x28\xb5\x2f\xfd", {"Content-Encoding": "zstd"})
    assert (packed.status, "zstd" in packed.message) == (415, True)
    assert scripted.fetch("/api/hello", method="HEAD").status == 404
    assert scripted.fetch(CHAT).status == 405


def test_a_wrong_base_url_is_explained(scripted):
    assert "add /v1" in scripted.fetch("/chat/completions", question(CHAT)).message
    assert "add /v1" in scripted.fetch("/models").message
    assert "remove /v1" in scripted.fetch("/v1" + MESSAGES, question(MESSAGES)).message
    assert "base URL" not in scripted.fetch("/v1/embeddings", question(CHAT)).message
