"""The routes of llama.cpp and vLLM: the tokenizer's, /props, and filling in the middle."""

import json
import shutil
from pathlib import Path

import jinja2
import openai
import pytest
import tokenizers
from wire import CHAT, COMPLETIONS, wait_for

ORACLE = tokenizers.Tokenizer.from_file(str(Path(__file__).parents[1] / "data/pocket/folder/tokenizer.json"))
TEXT = "Hello  wörld 😀\r\n<|im_end|><think>"
CHAT_BODY = {
    "messages": [{"role": "user", "content": "hi"}],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "chat_template_kwargs": {"enable_thinking": False},
}


def test_tokenize_and_detokenize_in_both_shapes(scripted):
    expected = ORACLE.encode(TEXT)
    vllm = scripted.fetch("/tokenize", {"model": "any", "prompt": TEXT, "return_token_strs": True}).json
    assert vllm == {
        "count": len(expected),
        "max_model_len": 2**17,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert scripted.fetch("/tokenize", {"content": TEXT, "add_special": True}).json["tokens"] == expected.ids
    assert scripted.fetch("/tokenize", {"content": [7, TEXT]}).json["tokens"] == [7, *expected.ids]
    assert scripted.fetch("/tokenize", {"content": ""}).json["tokens"] == []
    assert scripted.fetch("/detokenize", {"tokens": expected.ids}).json == {"content": TEXT, "prompt": TEXT}

    plain = scripted.fetch("/tokenize", {"content": TEXT, "parse_special": False, "with_pieces": True}).json["tokens"]
    assert ORACLE.token_to_id("<|im_end|>") not in [token["id"] for token in plain]
    pieces = [token["piece"] for token in plain]
    assert {type(piece) for piece in pieces} == {str, list}
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces).decode() == TEXT


def test_a_chats_prompt_is_shown_as_it_would_be_answered(scripted):
    asked = scripted.submit(CHAT, CHAT_BODY)
    assert scripted.fetch("/apply-template", CHAT_BODY).json == {"prompt": asked["prompt"]}
    assert scripted.fetch("/tokenize", CHAT_BODY).json["tokens"] == asked["tokens"]


@pytest.mark.parametrize("opens_turn", [True, False])
def test_a_client_can_apply_the_template_itself(scripted, opens_turn):
    """lm-evaluation-harness's remote tokenizer does, and needs the end token's spelling besides."""
    info = scripted.fetch("/tokenizer_info").json
    assert scripted.fetch("/tokenize", {"prompt": info["eos_token"]}).json["count"] == 1
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}][: 2 - opens_turn]
    body = {"messages": turns, "add_generation_prompt": opens_turn}
    template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(info["chat_template"])
    assert scripted.fetch("/apply-template", body).json["prompt"] == template.render(body)


def test_props(scripted):
    props = scripted.fetch("/props").json
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"], settings["params"]["top_k"]) == (2**17, 0.5, 20)
    assert (props["model_alias"], props["modalities"]["vision"], props["total_slots"] > 0) == ("scripted", False, True)
    assert props["chat_template"] == scripted.fetch("/tokenizer_info").json["chat_template"]
    assert scripted.fetch("/props", {}).status == 405


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {}, "content is required"),
        ("/tokenize", {"prompt": 5}, "prompt must be"),
        ("/tokenize", {"content": "a" * (2**22 + 1)}, "4 MiB"),
        ("/detokenize", {}, "tokens is required"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens[1] must be from 0"),
        ("/detokenize", {"tokens": [10**6]}, "tokens[0] must be from 0"),
        ("/apply-template", {}, "messages"),
        ("/apply-template", CHAT_BODY | {"chat_template": "x"}, "chat_template is not supported"),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, "input_suffix needs a model with tokens"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix needs a model with tokens"),
    ],
)
def test_refusals(scripted, route, body, words):
    reply = scripted.fetch(route, body)
    assert (reply.status, words in reply.message) == (400, True), reply.text


@pytest.fixture(scope="module")
def coder(pocket_folder, start_scripted, tmp_path_factory):
    """The pocket vocabulary with Qwen's tokens for filling in the middle."""
    model = shutil.copytree(pocket_folder, tmp_path_factory.mktemp("coder") / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for name in ["fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep"]:
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": f"<|{name}|>"})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return start_scripted(model=model, context=512)


def test_a_suffix_asks_for_the_middle(coder):
    coder.say("a + b<|file_sep|>other.py")
    client = openai.OpenAI(base_url=coder.url + "/v1", api_key="any")
    reply = client.completions.create(model="any", prompt="return ", suffix="\n# <|fim_middle|>", stop="other")
    assert coder.request["prompt"] == "<|fim_prefix|>return <|fim_suffix|>\n# <|fim_middle|><|fim_middle|>"
    assert coder.request["tokens"].count(coder.request["tokens"][-1]) == 1
    assert reply.choices[0].text == "a + b"
    assert coder.submit(COMPLETIONS, {"prompt": "", "suffix": "b"})["prompt"].startswith("<|fim_prefix|><|fim_suffix|>")
    assert coder.submit(COMPLETIONS, {"prompt": "a", "suffix": ""})["prompt"] == "a"


CURSOR = {"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\nf()\n"}


def test_infill_whole_and_streamed(coder):
    replies = []
    for stream in [False, True]:
        coder.say(" = 1\n  é = 2; END")
        replies.append(coder.fetch("/infill", CURSOR | {"stream": stream, "stop": ["END"], "return_tokens": True}))
    assert coder.request["prompt"] == "<|fim_prefix|>def f():\n  x<|fim_suffix|>\nf()\n<|fim_middle|>"
    whole, events = replies[0].json, replies[1].events
    assert whole["content"] == "".join(event["content"] for event in events) == " = 1\n  é = 2; "
    assert whole["tokens"] == [token for event in events for token in event["tokens"]] != []
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    for last in (whole, events[-1]):
        assert (last["stop_type"], last["stopping_word"], last["truncated"]) == ("word", "END", False)
        assert last["tokens_evaluated"] == last["timings"]["prompt_n"] == len(coder.request["tokens"])


@pytest.mark.parametrize("tokens_per_update", [1, 7])
def test_infill_as_an_editor_asks_for_it(coder, tokens_per_update):
    cancelled = len(coder.recorded("cancel"))
    coder.say(" = 1\n  y = 2\nz = 3\n", endless=True, delay_ms=20, tokens_per_update=tokens_per_update)
    fields = {
        "input_extra": [{"filename": "a.py", "text": "A = 1\n", "time": [1, 2]}],
        "n_indent": 2,
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/predicted_n", "stop_type", "content/nothing"],
    }
    reply = coder.fetch("/infill", CURSOR | fields).json
    assert "infill" in reply.pop("warnings")[0]
    kept = " = 1\n  y = 2\n"
    assert reply == {"content": kept, "timings/predicted_n": len(ORACLE.encode(kept)), "stop_type": "limit"}
    assert coder.request["prompt"].startswith(
        "<|repo_name|>project\n<|file_sep|>a.py\nA = 1\n<|file_sep|>file\n<|fim_p"
    )
    wait_for(lambda: len(coder.recorded("cancel")) == cancelled + 1)


def test_infill_ends_with_a_line_when_its_time_is_up(coder):
    coder.say("one two three four\nfive\n", tokens_per_update=1, delay_ms=10)
    assert coder.fetch("/infill", CURSOR | {"t_max_predict_ms": 1}).json["content"] == "one two three four\n"


def test_infill_is_never_trimmed(coder):
    assert (
        coder.fetch("/infill", CURSOR | {"input_suffix": "1" * 600}).json["error"]["code"] == "context_length_exceeded"
    )
    assert coder.fetch("/infill", {"input_prefix": "a"}).message == "input_suffix is required"
