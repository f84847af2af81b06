"""What all three chat dialects must do alike, through the official SDKs and a scripted model."""

import anthropic
import openai
import pytest
from sdk_chats import ADD, WEATHER, WRITE_FILE, Messages, call_text, tool

API_ERRORS = (openai.APIError, anthropic.APIError)


@pytest.mark.parametrize("tokens_per_update", [1, 16])
def test_reasoning_text_and_usage(scripted, new_chat, tokens_per_update):
    scripted.say("Hm, 思考 🤔.\n</think>\n\nHello 世界 🦊!", tokens_per_update=tokens_per_update, cached_tokens=5)
    answer = new_chat(scripted.url).ask("hi")
    assert (answer.reasoning, answer.text, answer.end) == ("Hm, 思考 🤔.", "Hello 世界 🦊!", "stop")
    assert (answer.prompt_tokens, answer.cached_tokens) == (len(scripted.request["tokens"]), 5)
    assert answer.output_tokens > 10
    assert {"rounds", "drafted", "accepted", "undraftable"} <= answer.speculation.keys()


def test_a_tool_loop_only_appends_to_the_tokens_the_model_wrote(scripted, new_chat):
    measure = tool("measure", "Measure.", size="number", options="object", label="string", exact="boolean")
    calls = call_text("measure", size=1.5, options='{"z": 1, "a": [2, "é"]}', label=42, exact="true")
    written = f"Two calls.\n</think>\n\nLet me see.\n\n{calls}\n{call_text('get_weather', city='Oslo')}"
    chat = new_chat(scripted.url, tools=(measure, WEATHER), system="Be brief.")
    scripted.say(written)
    answer = chat.ask("Go.")
    first_prompt = scripted.request["prompt"]
    assert (answer.text, answer.end) == ("Let me see.", "tool_calls")
    assert answer.calls == [
        ("measure", {"size": 1.5, "options": {"z": 1, "a": [2, "é"]}, "label": "42", "exact": True}),
        ("get_weather", {"city": "Oslo"}),
    ]
    assert len({call[0] for call in answer.raw_calls}) == 2

    scripted.say("Done.\n</think>\n\nIt is cold.")
    assert chat.give_results(answer, ["7", "cold"]).text == "It is cold."
    results = "".join(f"\n<tool_response>\n{text}\n</tool_response>" for text in ["7", "cold"])
    rest = f"<|im_end|>\n<|im_start|>user{results}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert scripted.request["prompt"] == first_prompt + written + rest


def test_arguments_keep_their_whitespace_and_survive_a_wrong_type(scripted, new_chat):
    scripted.say(call_text("write_file", path="{}", content="    return 🦊\n") + call_text("add", a="one", b=2))
    answer = new_chat(scripted.url, tools=(WRITE_FILE, ADD)).ask("Go.", thinking=False)
    assert answer.calls == [("write_file", {"path": "{}", "content": "    return 🦊\n"}), ("add", {"a": "one", "b": 2})]


def test_a_call_may_end_unclosed_thinking(scripted, new_chat):
    scripted.say("I will add.\n" + call_text("add", a=1, b=2))
    answer = new_chat(scripted.url, tools=(ADD,)).ask("Go.")
    assert (answer.reasoning, answer.calls) == ("I will add.", [("add", {"a": 1, "b": 2})])


def test_a_call_cut_by_the_cap_is_not_closed(scripted, new_chat):
    scripted.say(call_text("write_file", path="a.c", content="int x; " * 100))
    chat = new_chat(scripted.url, tools=(WRITE_FILE,))
    answer = chat.ask("Go.", thinking=False, max_tokens=60)
    assert answer.end == "length"
    if not isinstance(chat, Messages):  # whose SDK closes what it is streamed
        assert answer.raw_calls[0][2].rstrip().endswith(("int", "x", ";"))
    elif not chat.stream:
        assert answer.raw_calls == []
    scripted.say("Sorry.")
    assert chat.ask("Try again.", thinking=False).text == "Sorry."


def test_reasoning_cut_by_the_cap_stays_reasoning(scripted, new_chat):
    scripted.say("on and ", endless=True)
    answer = new_chat(scripted.url).ask("Go.", max_tokens=12)
    assert answer.reasoning.startswith("on and on")
    assert (answer.text, answer.end, answer.output_tokens) == ("", "length", 12)


@pytest.mark.parametrize("text", ["<read_file>\n<path>a.c</path>\n</read_file>", call_text("add", a=1, b=2)])
def test_without_tools_nothing_is_parsed(scripted, new_chat, text):
    scripted.say(text)
    answer = new_chat(scripted.url).ask("Go.", thinking=False)
    assert (answer.text, answer.calls) == (text, [])


def test_a_second_call_is_dropped_if_calls_may_not_be_parallel(scripted, new_chat):
    scripted.say(call_text("add", a=1, b=2) + "\n" + call_text("add", a=3, b=4))
    answer = new_chat(scripted.url, tools=(ADD,)).ask("Go.", thinking=False, parallel=False)
    assert (answer.calls, answer.end) == ([("add", {"a": 1, "b": 2})], "tool_calls")


def test_awkward_tool_schemas_are_accepted(scripted, new_chat):
    odd = {"type": "string", "maxLength": 50000, "pattern": "^(?!\\.)\\p{L}+$", "description": "word " * 200}
    tools = [
        {"name": f"mcp__{'long_name_' * 9}{i}", "description": "", "parameters": {"properties": {"x": odd}}}
        for i in range(100)
    ]
    empty = {"name": "nothing", "description": "", "parameters": {"type": "object", "properties": {}}}
    scripted.say(call_text("nothing"))
    assert new_chat(scripted.url, tools=(*tools, empty)).ask("Go.", thinking=False).calls == [("nothing", {})]


def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(scripted, new_chat):
    with pytest.raises(API_ERRORS, match="contains") as refusal:
        new_chat(scripted.url).ask("Go.", schema={"type": "array", "contains": {"type": "integer"}})
    assert refusal.value.status_code == 400


def test_a_full_queue_says_when_to_retry(scripted, new_chat):
    scripted.say("", queue_full=True)
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as refusal:
        new_chat(scripted.url).ask("Go.")
    assert refusal.value.response.headers["retry-after"] == "1"


def test_heartbeats_do_not_disturb_the_sdks(scripted, dialect):
    scripted.say("a b c", first_delay_ms=250, delay_ms=150, tokens_per_update=2)
    assert dialect(scripted.url, stream=True).ask("Go.", thinking=False).text == "a b c"


def test_both_sdks_list_the_model(scripted):
    chat = Messages(scripted.url, stream=False)
    assert [(model.id, model.context_length) for model in chat.openai.models.list()] == [("scripted", 1 << 17)]
    assert chat.openai.models.retrieve("any-name").id == "scripted"
    assert [model.id for model in chat.anthropic.models.list(limit=1000)] == ["scripted"]
