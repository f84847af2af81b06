"""A conversation held through an official SDK in each dialect, as an agent holds it: by sending back what it got."""

import json
from dataclasses import dataclass
from typing import Any

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

Json = dict[str, Any]


def tool(name: str, description: str, **types: str) -> Json:
    schema = {"type": "object", "properties": {key: {"type": t} for key, t in types.items()}, "required": list(types)}
    return {"name": name, "description": description, "parameters": schema}


# As the pocket model learnt them.
WEATHER = tool("get_weather", "Get the weather in a city.", city="string")
ADD = tool("add", "Add two integers.", a="integer", b="integer")
WRITE_FILE = tool("write_file", "Write a file.", path="string", content="string")


def call_text(name: str, **arguments: object) -> str:
    """A call as the model writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@dataclass
class Answer:
    reasoning: str
    text: str
    raw_calls: list[tuple[str, str, str]]  # id, name, arguments
    end: str  # in Chat's words
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    speculation: Json

    @property
    def calls(self) -> list[tuple[str, Json]]:
        return [(name, json.loads(arguments)) for _, name, arguments in self.raw_calls]


class Chat:
    def __init__(self, url: str, stream: bool, tools: tuple[Json, ...] = (), system: str = "") -> None:
        # The SDKs then check each reply against their own types.
        options: Json = {"api_key": "any", "max_retries": 0, "timeout": 300, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)
        self.stream, self.tools, self.system = stream, tools, system
        self.history: list[Any] = []

    def ask(self, question: str, **settings: Any) -> Answer:
        self.history.append({"role": "user", "content": question})
        return self.next(**settings)

    def give_results(self, answer: Answer, results: list[str], **settings: Any) -> Answer:
        self.history += self.results(list(zip((call[0] for call in answer.raw_calls), results, strict=True)))
        return self.next(**settings)

    def next(
        self,
        thinking: bool = True,
        max_tokens: int = 300,
        choice: str = "auto",
        parallel: bool = True,
        schema: Json | None = None,
        **extra: Any,
    ) -> Answer:
        """`choice` is auto, none, required or a tool's name. `extra` goes into the body as it is."""
        request = self.request(thinking, max_tokens, choice, parallel, schema)
        return self.send({"model": "any-name", **request, "extra_body": {"temperature": 0, **extra}})

    def results(self, results: list[tuple[str, str]]) -> list[Json]:
        raise NotImplementedError

    def request(self, thinking: bool, max_tokens: int, choice: str, parallel: bool, schema: Json | None) -> Json:
        raise NotImplementedError

    def send(self, request: Json) -> Answer:
        raise NotImplementedError


MODES = ("auto", "none", "required")


class ChatCompletions(Chat):
    def results(self, results: list[tuple[str, str]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results]

    def request(self, thinking: bool, max_tokens: int, choice: str, parallel: bool, schema: Json | None) -> Json:
        request: Json = {
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "max_completion_tokens": max_tokens,
            "reasoning_effort": "high" if thinking else "none",
            "tools": [{"type": "function", "function": function} for function in self.tools],
            "tool_choice": choice if choice in MODES else {"type": "function", "function": {"name": choice}},
            "parallel_tool_calls": parallel,
        }
        if schema:
            request["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema, "strict": True},
            }
        return request

    def send(self, request: Json) -> Answer:
        reply: Any
        if self.stream:
            state: Any = ChatCompletionStreamState()
            chunks = self.openai.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
            extras: Json = {}
            for chunk in chunks:
                state.handle_chunk(chunk)
                extras |= chunk.model_extra or {}
            reply = state.current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**request)
            extras = reply.model_extra
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump(exclude_none=True))
        return Answer(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or []],
            reply.choices[0].finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            extras["speculation"],
        )


class Responses(Chat):
    def results(self, results: list[tuple[str, str]]) -> list[Json]:
        return [{"type": "function_call_output", "call_id": call, "output": text} for call, text in results]

    def request(self, thinking: bool, max_tokens: int, choice: str, parallel: bool, schema: Json | None) -> Json:
        request: Json = {
            "instructions": self.system,
            "input": self.history,
            "max_output_tokens": max_tokens,
            "reasoning": {"effort": "high" if thinking else "none"},
            "tools": [{"type": "function", **function} for function in self.tools],
            "tool_choice": choice if choice in MODES else {"type": "function", "name": choice},
            "parallel_tool_calls": parallel,
        }
        if schema:
            request["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": schema, "strict": True}}
        return request

    def send(self, request: Json) -> Answer:
        reply: Any
        if self.stream:
            with self.openai.responses.stream(**request) as stream:
                events: list[Any] = list(stream)
            reply = events[-1].response
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = self.openai.responses.create(**request)
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in reply.output]
        calls = [(item.call_id, item.name, item.arguments) for item in reply.output if item.type == "function_call"]
        return Answer(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            calls,
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            reply.usage.output_tokens,
            reply.speculation,
        )


class Messages(Chat):
    def results(self, results: list[tuple[str, str]]) -> list[Json]:
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in results]
        return [{"role": "user", "content": blocks}]

    def request(self, thinking: bool, max_tokens: int, choice: str, parallel: bool, schema: Json | None) -> Json:
        mode = {"type": choice.replace("required", "any")} if choice in MODES else {"type": "tool", "name": choice}
        request: Json = {
            "system": self.system,
            "messages": self.history,
            "max_tokens": max_tokens,
            "thinking": {"type": "adaptive" if thinking else "disabled"},
            "tools": [
                {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
                for t in self.tools
            ],
            "tool_choice": {**mode, "disable_parallel_tool_use": not parallel},
        }
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return request

    def send(self, request: Json) -> Answer:
        reply: Any
        if self.stream:
            with self.anthropic.messages.stream(**request) as stream:
                extras: Any = next(event for event in stream if event.type == "message_delta")
                reply = stream.get_final_message()
        else:
            extras = reply = self.anthropic.messages.create(**request)
        self.history.append({"role": "assistant", "content": reply.content})
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(block.id, block.name, json.dumps(block.input)) for block in reply.content if block.type == "tool_use"],
            {"tool_use": "tool_calls", "max_tokens": "length"}.get(reply.stop_reason, "stop"),
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.cache_read_input_tokens,
            reply.usage.output_tokens,
            extras.speculation,
        )
