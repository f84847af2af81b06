"""Walks the official SDKs' request types. Each string in them must reach the prompt, or be excused here by name."""

import itertools
import types
import typing

import pytest
import typing_extensions
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, question

TEXT = "<any text>"
REQUESTS = {
    "chat": (CHAT, chat_params.CompletionCreateParamsBase),
    "responses": (RESPONSES, response_create_params.ResponseCreateParamsBase),
    "messages": (MESSAGES, message_create_params.MessageCreateParamsBase),
    "beta": (MESSAGES, beta_params.MessageCreateParamsBase),
    "completions": (COMPLETIONS, completion_create_params.CompletionCreateParamsBase),
}


def examples(hint, key="", outer=()):
    """Values of a type, with all optional keys, among which every member of every union appears."""
    origin, arguments = typing_extensions.get_origin(hint), typing_extensions.get_args(hint)
    if origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
        return examples(arguments[0], key, outer)
    if origin in (typing.Literal, typing_extensions.Literal):
        return list(arguments if key in ("type", "role") else arguments[-1:])
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in examples(member, key, outer)]
    if origin is dict:
        return [{"key": value} for value in examples(arguments[1], key, outer)]
    if origin:
        return [[value] for value in examples(arguments[0], key, outer)]
    if typing_extensions.is_typeddict(hint) and hint not in outer:
        hints = typing_extensions.get_type_hints(hint, include_extras=True)
        fields = {name: values for name in hints if (values := examples(hints[name], name, (*outer, hint)))}
        first = {name: values[0] for name, values in fields.items()}
        return [first] + [first | {name: value} for name, values in fields.items() for value in values[1:]]
    # What is left are None, files, and the classes of replies, which the SDK sends as the same JSON.
    return {str: [TEXT], object: [{"key": TEXT}], int: [1], float: [1.0], bool: [False]}.get(hint, [])


def fields_of(name):
    hints = typing_extensions.get_type_hints(REQUESTS[name][1], include_extras=True)
    return {field: examples(hint, field) for field, hint in hints.items()}


def numbered(value, places, path=()):
    """Gives each string a word of its own, and notes the keys and types on the way to it."""
    if value == TEXT:
        places[word := f"word {len(places)}."] = path
        return word
    if isinstance(value, list):
        return [numbered(item, places, path) for item in value]
    if not isinstance(value, dict):
        return value
    path += tuple(f"={value[key]}" for key in ("type", "role") if value.get(key, TEXT) != TEXT)
    return {key: numbered(item, places, (*path, key)) for key, item in value.items()}


# A string is excused if its path has all the steps of one of these.
EXCUSED = [
    # Ids, and what only its maker can read.
    *(["id"], ["call_id"], ["tool_call_id"], ["tool_use_id"], ["approval_request_id"], ["caller"], ["fingerprint"]),
    *(["signature"], ["encrypted_content"], ["encrypted_index"], ["encrypted_stdout"], ["=redacted_thinking"]),
    *(["logprobs"], ["=fallback"], ["=image_generation_call", "result"]),
    # A result is known by its call, which names the tool.
    *(["=function_call_output", "name"], ["=function_call_output", "namespace"], ["=tool_result", "toolset_name"]),
    # The whole is there: a summary of reasoning, and the only assistant's own name.
    *(["=reasoning", "summary"], ["=assistant", "name"]),
    # The client ran the call, and the tool's definition tells the model where.
    *(["=shell_call", "environment"], ["=shell_call", "status"]),
    # These name a tool that nothing in the example defines.
    *(["=configuration_update", "reference"], ["=configuration_update", "remove"], ["=tool_removal"]),
    ["=configuration_update", "format", "name"],
    ["=configuration_update", "format", "schema"],  # is enforced
]


def check_strings(scripted, route, field, value):
    """The strings that were lost."""
    places = {}
    value = numbered(value, places)
    body = question(route, chat_template_kwargs={"preserve_thinking": True})
    if field in ("messages", "input") and isinstance(value, list):
        turn = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]
        value = [*turn, *value, *turn]
    body |= {field: value, "max_tokens": 1}
    scripted.say("ok")
    reply = scripted.fetch(route, body)
    if reply.status == 400 and "this server stores nothing" in reply.message:
        assert any(kind in str(value) and kind in reply.message for kind in ("compaction", "item_reference"))
        return []
    assert reply.status == 200, (reply.text, value)
    prompt, warned = scripted.request["prompt"], " ".join(reply.json.get("warnings", [])).replace(",", "").split()
    return [
        path
        for word, path in places.items()
        if word not in prompt
        and not any(set(steps) <= set(path) for steps in EXCUSED)
        and not any(step[1:] in warned for step in path if step.startswith("="))
    ]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *itertools.product(["chat", "messages", "beta"], ["messages", "tools"]),
        *itertools.product(["responses"], ["input", "instructions", "tools"]),
        *itertools.product(["messages", "beta"], ["system"]),
    ],
)
def test_every_string_reaches_the_prompt(scripted, name, field):
    values = fields_of(name)[field]
    assert values
    lost = {"/".join(path) for value in values for path in check_strings(scripted, REQUESTS[name][0], field, value)}
    assert not lost, "\n".join(sorted(lost))


HONOURED = """
    echo frequency_penalty include input instructions logit_bias logprobs max_completion_tokens max_output_tokens
    max_tokens messages output_config parallel_tool_calls presence_penalty prompt_cache_options reasoning
    reasoning_effort response_format seed stop stop_sequences stream_options system temperature text thinking
    tool_choice tools top_logprobs top_p verbosity"""
# They are about billing, storage, speed or tools that are left out. A prompt that does not fit is always refused.
WITHOUT_EFFECT = """
    access_programs background_options billing_policy diagnostics fallback_credit_token fallbacks image inference_geo
    max_tool_calls metadata model prediction prompt_cache_key prompt_cache_retention resumption safety_identifier
    server_timeout_minutes service_tier speed storage_routing store truncation user user_profile_id workspace_id
    betas cache_control"""
ASKING = {"n": 129, "best_of": 2, "background": True, "modalities": ["audio"]}


@pytest.mark.parametrize("name", REQUESTS)
def test_every_other_field_is_refused_or_warned_of_by_name(scripted, name):
    route = REQUESTS[name][0]
    for field, values in fields_of(name).items():
        if field in HONOURED.split() or (route, field) == (COMPLETIONS, "prompt"):
            continue
        reply = scripted.fetch(route, question(route, max_tokens=1) | {field: ASKING.get(field, values[-1])})
        if field in WITHOUT_EFFECT.split():
            assert reply.status == 200, reply.text
        else:
            assert field in (reply.message if reply.status == 400 else str(reply.json.get("warnings"))), field
