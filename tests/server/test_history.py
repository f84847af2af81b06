"""What the model is shown of results, attachments, names, and tools that come and go."""

import base64
import json

import openai
import pytest
from sdk_chats import ADD, WEATHER, call_text
from wire import CHAT, CHAT_ROUTES, MESSAGES, RESPONSES, question

HI, OK = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}
PIXELS = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{PIXELS}"}},
    RESPONSES: {"type": "input_image", "image_url": f"data:image/gif;base64,{PIXELS}", "detail": "auto"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": PIXELS}},
}
NOT_SHOWN = "an image here, which could not be shown to you"
NO_THINKING = {"thinking": {"type": "disabled"}}


def body(route, history, **fields):
    return {"input" if route == RESPONSES else "messages": history, **fields}


def prompt(scripted, route, history, **fields):
    return scripted.submit(route, body(route, history, **fields))["prompt"]


def tool_loop(route, result):
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"}
        return [HI, call, {"type": "function_call_output", "call_id": "1", "output": result}]
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{}"}}]}
        return [HI, call, {"role": "tool", "tool_call_id": "1", "content": result}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]}
    return [HI, call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]}]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_result_may_be_any_json(scripted, route):
    for result in [
        *(0, False, [], {}, [1, None, [2]], {"rows": [{"a": None}], "id": 7, "encrypted_notes": "x"}),
        [{"name": "a\nb", "id": 1}, {"name": "c", "id": 2}],
        [{"text": "hello", "author": "Ann"}],
        [{"type": "text", "text": "hello", "sender": "Ann"}],
        [{"type": "image", "name": "cat.png"}, {"type": 3}, {"type": "document", "source": "web"}],
        {"type": "text", "text": 5},
    ]:
        shown = json.dumps(result, separators=(",", ":"))
        assert f"<tool_response>\n{shown}\n</tool_response>" in prompt(scripted, route, tool_loop(route, result))


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_numbers_keep_their_digits(scripted, route):
    numbers = ["1.50", "1E3", "-0", str(2**64 - 1), "9" * 400, "0.1000000000000000055511151231257827", "1e999"]
    tool = {"name": "add", "input_schema" if route == MESSAGES else "parameters": {"properties": {"a": {"enum": "@"}}}}
    text = json.dumps(body(route, tool_loop(route, {"n": "@"}), tools=[tool]))
    text = text.replace('"{}"', '{"a": "@"}').replace('"input": {}', '"input": {"a": "@"}')
    shown = scripted.submit(route, text.replace('"@"', f"[{','.join(numbers)}]").encode())["prompt"]
    assert shown.replace(", ", ",").count(",".join(numbers)) == 3


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_an_image_is_refused_only_in_the_newest_question(scripted, route):
    asking = {"role": "user", "content": [{"type": "text", "text": "What is it?"}, IMAGES[route]]}
    for history in [[HI, OK, asking], [HI, OK, asking, {"role": "system", "content": "Hurry."}], [HI, OK, asking, OK]]:
        reply = scripted.fetch(route, body(route, history))
        assert reply.status == 400
        assert "[2].content[1] is an image that the model cannot read" in reply.message
    from_mcp = {"content": [{"type": "image", "data": PIXELS, "mimeType": "image/gif"}]}
    for history in [
        [asking, OK, HI],
        [asking, HI],
        [asking, *tool_loop(route, "3")[1:]],
        tool_loop(route, [IMAGES[route]]),
        tool_loop(route, from_mcp),
    ]:
        shown = prompt(scripted, route, history)
        assert (NOT_SHOWN in shown, PIXELS in shown) == (True, False)
    assert "an image" in scripted.fetch(route, body(route, [asking, OK, HI], max_tokens=1)).json["warnings"][0]


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ({"content": "hi", "images": [PIXELS]}, "an image"),
        ({"content": [{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}]}, "audio"),
        ({"content": [{"type": "video_url", "video_url": {"url": "file:///a.mp4"}}]}, "a video"),
        ({"content": [{"type": "file", "file": {"file_data": encoded(b"%PDF-1.4 text")}}]}, "a file"),
        ({"content": [{"type": "file", "file": {"file_data": encoded("é".encode("utf-16"))}}]}, "a file"),
        ({"content": [{"type": "input_file", "file_id": "file-1"}]}, "a file"),
        ({"content": [{"type": "document", "source": {"type": "content", "content": [IMAGES[MESSAGES]]}}]}, "an image"),
    ],
)
def test_so_is_whatever_else_is_not_text(scripted, message, kind):
    asking = {"role": "user", **message}
    assert f"is {kind} that the model cannot read" in scripted.fetch(CHAT, body(CHAT, [asking])).message
    assert f"There was {kind} here" in prompt(scripted, CHAT, [asking, OK, HI])


@pytest.mark.parametrize("prefix", ["", "data:text/csv;base64,"])
def test_an_attached_text_file_is_read(scripted, prefix):
    part = {"type": "input_file", "filename": "a.csv", "file_data": prefix + encoded("\ufeffné,1\n".encode())}
    assert "[filename: a.csv]\nné,1" in prompt(scripted, RESPONSES, [{"role": "user", "content": [part]}])


def test_speakers_keep_their_names_but_for_a_lone_assistant(scripted):
    history = [HI | {"name": "Ann"}, OK | {"name": "planner"}, HI]
    assert "user\nAnn: hi<|im_end|>\n<|im_start|>assistant\nok<" in prompt(scripted, CHAT, history)
    assert "planner: ok" in prompt(scripted, CHAT, [*history, OK | {"name": "coder"}, HI])


def test_a_system_message_may_last_one_turn_and_set_the_effort(scripted):
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in prompt(scripted, MESSAGES, [HI, passing])
    assert "Hurry." not in prompt(scripted, MESSAGES, [HI, passing, OK, HI])
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert prompt(scripted, RESPONSES, [HI, update], reasoning={"effort": "high"}).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (RESPONSES, {"reasoning": {"context": "all_turns"}}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
    ],
)
def test_each_apis_way_to_keep_past_reasoning(scripted, route, fields):
    assert "Mine." in prompt(scripted, route, [HI, OK | {"content": "<think>Mine.</think>ok"}, HI], **fields)


def test_a_schemas_words_are_shown_and_its_bare_form_is_not(scripted):
    def shown(schema, **more):
        details = {"name": "r", "schema": schema, **more}
        return prompt(scripted, CHAT, [HI], response_format={"type": "json_schema", "json_schema": details})

    assert shown({"type": "integer"}) == prompt(scripted, CHAT, [HI])
    assert "In metres." in shown({"type": "integer", "description": "In metres."})
    assert "A height." in shown({"type": "integer"}, description="A height.")
    assert "brief" in prompt(scripted, CHAT, [HI], verbosity="low")


def test_additional_tools_can_be_called_and_only_add_to_the_prompt(scripted):
    def adding(tool):
        return {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", **tool}]}

    first = prompt(scripted, RESPONSES, [adding(ADD), HI], **NO_THINKING)
    assert first == prompt(scripted, RESPONSES, [HI], tools=adding(ADD)["tools"], **NO_THINKING)
    history = [adding(ADD), *tool_loop(RESPONSES, "3"), adding(WEATHER)]
    scripted.say(call_text("get_weather", city="Oslo"))
    (call,) = scripted.fetch(RESPONSES, body(RESPONSES, history, **NO_THINKING)).json["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Oslo"})
    assert scripted.request["prompt"].startswith(first)
    assert WEATHER["description"] in scripted.request["prompt"][len(first) :]


def test_a_removed_tool_cannot_be_chosen_until_it_is_added_again(scripted):
    def change(kind):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": "add"}}]}

    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in (ADD, WEATHER)]
    history, choice = [HI, OK, HI, change("tool_removal")], {"type": "tool", "name": "add"}
    assert "add is no longer available" in prompt(scripted, MESSAGES, history, tools=tools)
    assert "tool_choice" in scripted.fetch(MESSAGES, body(MESSAGES, history, tools=tools, tool_choice=choice)).message
    again = prompt(scripted, MESSAGES, [*history, change("tool_addition")], tools=tools, tool_choice=choice)
    assert "add is available again" in again


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_chat_completions(scripted, stream):
    tools, written = [{"type": "custom", "custom": {"name": "run"}}], call_text("run", input='print("1.50")')
    scripted.say(written)
    reply = scripted.fetch(CHAT, question(CHAT, tools=tools, stream=stream, **NO_THINKING))
    parts = [e["choices"][0]["delta"] for e in reply.events] if stream else [reply.json["choices"][0]["message"]]
    (call,) = [call for part in parts for call in part.get("tool_calls", [])]
    assert (call["type"], call["custom"]) == ("custom", {"name": "run", "input": 'print("1.50")'})
    assert written in prompt(scripted, CHAT, [HI, {"role": "assistant", "tool_calls": [call]}, HI], tools=tools)


@pytest.mark.parametrize(
    ("tool", "key", "arguments"),
    [
        ({"type": "shell"}, "action", {"commands": ["ls"]}),
        ({"type": "local_shell"}, "action", {"command": ["ls"]}),
        ({"type": "apply_patch"}, "operation", {"type": "create_file", "path": "a", "diff": "+x"}),
        ({"type": "tool_search", "execution": "client"}, "arguments", {"query": "mail"}),
    ],
)
def test_built_in_tools_that_the_client_runs(scripted, tool, key, arguments):
    written = call_text(tool["type"], **{k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()})
    scripted.say(written)
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="any", _strict_response_validation=True)
    with client.responses.stream(model="any", input="hi", tools=[tool], reasoning={"effort": "none"}) as events:
        (item,) = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
    assert (item["type"], item[key].items() >= arguments.items()) == (tool["type"] + "_call", True)
    assert set(written.split("\n")) <= set(
        prompt(scripted, RESPONSES, [HI, item, HI]).replace("<|im_end|>", "").split("\n")
    )


def test_anthropics_client_tools_get_a_schema_and_hosted_ones_a_warning(scripted):
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}]
    scripted.say(call_text("bash", restart="true"))
    reply = scripted.fetch(MESSAGES, question(MESSAGES, tools=tools)).json
    assert reply["content"][0]["input"] == {"restart": True}
    assert reply["warnings"][0].endswith("not offered them: web_search_20250305")
