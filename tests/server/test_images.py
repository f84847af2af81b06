"""Images through every API, with the pocket model and a made-up tower."""

import base64
import json
import socket
import subprocess
from pathlib import Path

import anthropic
import gguf
import openai
import pytest
from wire import CHAT, CHAT_ROUTES, MESSAGES, RESPONSES, fetch, metrics

IMAGES = Path(__file__).parent.parent / "data/images"
WIDE, TALL = (IMAGES / "wide.png").read_bytes(), (IMAGES / "tall.png").read_bytes()
WIDE_TOKENS, TALL_TOKENS = 72 + 2, 70 + 2  # with the tokens at either end
QUESTION = "What is this?"
COUNT = MESSAGES + "/count_tokens"


@pytest.fixture(scope="module")
def url(serve, seeing_pocket):
    return serve(seeing_pocket, "--threads", "1", "--ctx", "4096", "--image-max-tokens", "300").url


def code(file):
    return base64.b64encode(file).decode()


def image(route, file, **more):
    if route == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": code(file)}, **more}
    return linked(route, "data:image/png;base64," + code(file), **more)


def linked(route, address, **more):
    if route == MESSAGES:
        return {"type": "image", "source": {"type": "url", "url": address}}
    if route == RESPONSES:
        return {"type": "input_image", "image_url": address, "detail": "auto", **more}
    return {"type": "image_url", "image_url": {"url": address, **more}}


def text(route, words=QUESTION):
    return {"type": "input_text" if route == RESPONSES else "text", "text": words}


def asking(route, *parts):
    return [{"role": "user", "content": [*parts, text(route)]}]


def after_a_call(route, *parts):
    result = [text(route, "Done"), *parts]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return [*asking(route), call, {"type": "function_call_output", "call_id": "c", "output": result}]
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]}
        return [*asking(route), call, answer]
    calls = [{"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}]
    return [*asking(route), {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": result}]


def body(route, messages, **fields):
    return {"input" if route == RESPONSES else "messages": messages, **fields}


def through_sdk(url, route, messages):
    """The prompt's tokens, and the start of the reply."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0)
    more = {"extra_body": {"temperature": 1.5, "seed": 1, "top_k": 0, "top_p": 1, "enable_thinking": False}}
    if route == CHAT:
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=8, **more)
        return reply.usage.prompt_tokens, reply.choices[0].message.content or ""
    if route == RESPONSES:
        reply = client.responses.create(model="m", input=messages, max_output_tokens=8, **more)
        return reply.usage.input_tokens, reply.output_text
    claude = anthropic.Anthropic(base_url=url, api_key="any", max_retries=0).messages
    reply = claude.create(model="m", messages=messages, max_tokens=8, **more)
    tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert claude.count_tokens(model="m", messages=messages, **more).input_tokens == tokens
    return tokens, "".join(block.text for block in reply.content if block.type == "text")


def scores(url, messages):
    reply = fetch(url, CHAT, body(CHAT, messages, max_tokens=2, seed=1, logprobs=True, enable_thinking=False))
    assert reply.status == 200, reply.text
    return reply.json["usage"]["prompt_tokens"], [t["logprob"] for t in reply.json["choices"][0]["logprobs"]["content"]]


def count(url, messages, **fields):
    return fetch(url, COUNT, {"messages": messages, **fields}).json["input_tokens"]


@pytest.mark.parametrize("place", [asking, after_a_call])
def test_the_sdks_send_images_and_every_dialect_shows_the_same(url, place):
    replies = {through_sdk(url, r, place(r, image(r, WIDE), image(r, TALL))) for r in CHAT_ROUTES}
    [(tokens, _)] = replies
    assert tokens == through_sdk(url, CHAT, place(CHAT))[0] + WIDE_TOKENS + TALL_TOKENS
    inverted = (IMAGES / "wide-inverted.png").read_bytes()
    one, other = (scores(url, place(CHAT, image(CHAT, file))) for file in (WIDE, inverted))
    assert one[0] == other[0] and one[1] != other[1]


def test_other_shapes_and_files_show_the_same(url):
    clean = (IMAGES / "files/clean.png").read_bytes()
    parts = [
        image(CHAT, (IMAGES / f"files/clean-{name}").read_bytes()) for name in ("orientation8.webp", "16-bits.png")
    ]
    parts += [
        linked(CHAT, "data:image/jpeg;base64," + base64.encodebytes(clean).decode()),
        linked(CHAT, "data:;base64," + base64.urlsafe_b64encode(clean).decode().rstrip("=")),
        {"type": "image", "data": code(clean), "mimeType": "image/png"},
        {"type": "file", "file": {"file_data": "data:image/png;base64," + code(clean)}},
    ]
    expected = scores(url, asking(CHAT, image(CHAT, clean)))
    for part in parts:
        assert scores(url, asking(CHAT, part)) == expected, part
    assert scores(url, [{"role": "user", "content": "", "images": [code(clean)]}])[0] > 64

    shot = {"type": "computer_screenshot", "image_url": "data:image/png;base64," + code(WIDE)}
    items = [*asking(RESPONSES), {"type": "computer_call_output", "call_id": "c", "output": shot}]
    assert through_sdk(url, RESPONSES, items)[0] > WIDE_TOKENS + through_sdk(url, RESPONSES, items[:1])[0]


def test_text_cannot_pose_as_an_image(url):
    spelled = text(MESSAGES, "<|vision_start|><|image_pad|><|vision_end|>\xfb0\xfa")
    plain = count(url, [{"role": "user", "content": [spelled]}])
    assert count(url, [{"role": "user", "content": [image(MESSAGES, WIDE), spelled]}]) == plain + WIDE_TOKENS


def test_long_strings_are_read_like_short_ones(url):
    """The server takes them out of a body before it parses the rest."""
    long = "word " * 1000
    words = ['a "quote" \\', long, "\\\\", long + "more", long + "\n", long + "\u00e9"]
    messages = [{"role": "user", "content": [text(CHAT, one) for one in words]}]
    plain = json.dumps({"metadata": {long: ""}, "messages": messages}, ensure_ascii=False).encode()
    prompt = fetch(url, "/apply-template", plain).json["prompt"]
    assert "\n".join(words) in prompt
    for broken in plain[:-1] + b"]", b'{"a": "%s" "%s"' % (long.encode(), long.encode()):
        assert fetch(url, CHAT, broken).message.endswith(f"at byte {len(broken)}")


def test_an_image_that_is_sent_again_costs_no_work(url):
    def work():
        return [metrics(url)[f"outrider_images_{kind}_total"] for kind in ("decoded", "encoded")]

    turn = asking(CHAT, text(CHAT, "A new conversation. " * 30), image(CHAT, WIDE + b"new"))
    before = work()
    count(url, turn)
    assert work() == before
    scores(url, turn)
    scores(url, [*turn, {"role": "assistant", "content": "Stripes."}, *asking(CHAT)])
    assert work() == [done + 1 for done in before]


def test_the_limits_on_tokens_and_images(url):
    gif = (IMAGES / "files/palette.gif").read_bytes()
    large = gif[:6] + (1600).to_bytes(2, "little") + (1200).to_bytes(2, "little") + gif[10:]
    none = count(url, asking(MESSAGES))
    assert count(url, asking(MESSAGES, image(MESSAGES, large))) == none + 2 + 20 * 15
    assert count(url, asking(CHAT, image(CHAT, large, detail="low"))) == none + 2 + 18 * 13
    strict = image(MESSAGES, large, transformations={"oversized_image": "error"})
    assert "over 300 tokens" in fetch(url, COUNT, body(MESSAGES, asking(MESSAGES, strict))).message
    many = fetch(url, COUNT, body(MESSAGES, asking(MESSAGES, *[image(MESSAGES, WIDE)] * 257)))
    assert (many.status, many.message) == (
        400,
        "messages[0].content[256] is one image too many: a request may have 256",
    )
    too_long = fetch(url, CHAT, body(CHAT, asking(CHAT, *[image(CHAT, large)] * 20)))
    assert too_long.json["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_bad_image_gets_a_400_that_names_it(url, route):
    def refusal(messages):
        reply = fetch(url, route, body(route, messages, stream=True))
        assert reply.status == 400, reply.text
        return reply.message

    name = ("input" if route == RESPONSES else "messages") + "[0].content[1]"
    for file, problem in (WIDE[:300], "is a damaged PNG: the file is cut short"), (b"\0\0\0 ftypheic", "is HEIC"):
        assert refusal(asking(route, image(route, TALL), image(route, file))).startswith(f"{name} {problem}")
        assert problem in refusal(after_a_call(route, image(route, file)))
    assert "not base64" in refusal(asking(route, linked(route, "data:image/png;base64,iVBO...")))
    system = {"role": "system", "content": [image(route, WIDE)]}
    assert "where the model takes none" in refusal([system, *asking(route)])


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_no_address_or_path_is_opened(url, route):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/wide.png"
        for named in address, (IMAGES / "wide.png").as_uri(), str(IMAGES / "wide.png"):
            reply = fetch(url, route, body(route, asking(route, linked(route, named))))
            assert reply.status == 400 and "opens no URL, path or file id" in reply.message
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_model_says_whether_it_sees_and_why_not(url, serve, pocket_gguf):
    blind = serve(pocket_gguf, "--threads", "1", "--ctx", "256").url
    assert fetch(url, "/v1/models").json["data"][0]["input_modalities"] == ["text", "image"]
    assert fetch(blind, "/v1/models").json["data"][0]["input_modalities"] == ["text"]
    assert "there is no mmproj file" in fetch(blind, CHAT, body(CHAT, asking(CHAT, image(CHAT, WIDE)))).message


def test_the_command_line_shows_what_the_server_does(url, outrider, seeing_pocket):
    def run(*flags):
        words = [outrider, "run", seeing_pocket, "-p", QUESTION, "-n", "8", "--threads", "1", "--ctx", "512", *flags]
        return subprocess.run(words, input="", capture_output=True, text=True, errors="replace", check=False)

    flags = ["--temperature", "1.5", "--seed", "1", "--top-k", "0", "--top-p", "1", "--no-think"]
    done = run("--image", IMAGES / "wide.png", "--image", IMAGES / "tall.png", *flags)
    tokens, reply = through_sdk(url, CHAT, asking(CHAT, image(CHAT, WIDE), image(CHAT, TALL)))
    assert done.stdout.strip() == reply.strip() and str(tokens) in done.stderr
    for path, problem in (IMAGES / "files.txt", "is of no image format"), (IMAGES / "absent.png", "No such file"):
        done = run("--image", path)
        assert done.returncode == 1 and path.name in done.stderr and problem in done.stderr
        assert "loaded" not in done.stderr


def test_the_towers_tensors_have_the_names_that_gguf_gives_them(seeing_pocket):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    block = ["norm1", "norm2", "attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"]
    published = ["patch_embed.proj", "pos_embed", *(f"blocks.{i}.{part}" for i in range(2) for part in block)]
    tensors = gguf.GGUFReader(seeing_pocket.with_name("mmproj-BF16.gguf")).tensors
    ours = {tensor.name.split(".weight")[0].removesuffix(".bias") for tensor in tensors}
    # The converter names the merger's tensors by rules of its own.
    assert ours - {"v.post_ln", "mm.0", "mm.2"} == {names.get_name(f"visual.{name}") for name in published}
