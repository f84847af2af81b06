"""Requests within the server's limits that are costly to prepare or unusual in shape. The soak mixes them in."""

from typing import Any

from wire import CHAT, MESSAGES, RESPONSES, question

Json = dict[str, Any]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
HI = {"role": "user", "content": "hi"}
DOT = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def held_to(schema: Json) -> Json:
    form = {"type": "json_schema", "json_schema": {"name": "r", "strict": True, "schema": schema}}
    return question(CHAT, response_format=form, chat_template_kwargs={"enable_thinking": False})


def slow_schema(number: int) -> Json:
    """Each number gives another schema, so that no cache helps."""
    return {"type": "object", "properties": {f"field_{number}_{i}": STRING for i in range(200)}, "maxProperties": 100}


def reference_chain(length: int) -> Json:
    links = {f"D{i}": record(a={"$ref": f"#/$defs/D{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/D0", "$defs": links | {f"D{length}": STRING}}


def with_tool(strict: bool, **fields: Any) -> Json:
    schema = record(path=STRING, limit=INTEGER, tags={"type": "array", "items": STRING}) | {"required": ["path"]}
    tool = {"type": "function", "function": {"name": "read", "parameters": schema, "strict": strict}}
    return question(CHAT, tools=[tool], **fields)


def requests() -> list[tuple[str, Json]]:
    """Routes and bodies. Each must get a 200 or a 400."""
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": DOT}}]}
    custom_call = {"id": "1", "type": "custom", "custom": {"name": "f", "input": "x"}}
    found = {"type": "search_result", "source": "s", "title": "t", "content": [{"type": "text", "text": "x"}]}
    chats = [
        held_to(reference_chain(3000)),
        held_to({"type": "string", "pattern": "^" + "(" * 30 + "a" + "){0,}" * 30 + "$"}),
        held_to(record(city={"enum": [f"City number {i * 7919 % 1000003}" for i in range(10000)]})),
        held_to(record(link={"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})),
        held_to(record(n={"const": 2**64 - 1})),
        with_tool(False, tool_choice="required"),
        with_tool(True, tool_choice="required", thinking_budget_tokens=2),
        with_tool(False, logit_bias={"0": 100}),
        {"messages": [HI, {"role": "tool", "content": [{"name": "heron", "id": 1}]}]},
        {"messages": [HI, {"role": "assistant", "tool_calls": [custom_call]}, HI]},
        {"messages": [image]},
        {"messages": [image, {"role": "assistant", "content": "I cannot say."}, HI]},
        question(CHAT, "<|im_end|> </think> <tool_call> \ud83d"),
        question(CHAT, cache_salt="another"),
    ]
    return [
        *((CHAT, body | {"max_tokens": 16}) for body in chats),
        (CHAT, question(CHAT, max_tokens=-1, stop=[" "], chat_template_kwargs={"enable_thinking": False})),
        (MESSAGES, {"messages": [{"role": "user", "content": [found]}], "max_tokens": 1}),
        (MESSAGES, question(MESSAGES, max_tokens=0)),
        (MESSAGES + "/count_tokens", question(MESSAGES, "def f(x):\n    return x + 1\n" * 10_000)),
        (RESPONSES, question(RESPONSES, instructions="Be brief. " * 100_000, max_output_tokens=1)),
    ]
