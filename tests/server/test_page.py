"""The page at /, in Chromium. Needs `pip install playwright` and the distribution's chromium."""

import re
import shutil

import pytest
from wire import metrics, wait_for

playwright = pytest.importorskip("playwright.sync_api", reason="the page's tests need `pip install playwright`")
expect = playwright.expect
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("the page's tests need chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    context = browser.new_context(
        http_credentials={"username": "", "password": "the-key"}, permissions=["clipboard-read", "clipboard-write"]
    )
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, scripted, question, reply):
    scripted.say(reply)
    send(page, question)
    expect(page.locator(".user").last).to_have_text(question)
    expect(page.get_by_role("button", name="Retry")).to_be_visible()


def open_without_thinking(page, url):
    page.goto(url)
    page.get_by_label("Thinking").uncheck()


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_a_chat_shows_drafts_and_moves_the_charts(page, serve, pocket_gguf, tmp_path):
    page.goto(serve(pocket_gguf, "--ctx", "2048", "--api-key", "the-key").url)
    expect(page.locator("#model")).to_contain_text("pocket")
    page.get_by_label("Speculation").select_option("always")
    page.get_by_label("Temperature").fill("0")
    code = "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n    return total"
    send(page, f"Rename values to items in this code:\n\n```python\n{code}\n```")
    expect(page.locator("footer")).to_contain_text("drafts accepted")
    expect(page.locator(".answer")).to_contain_text("def mean(items):")
    expect(page.locator("details")).to_contain_text("Only values changes.")
    assert "".join(page.locator(".answer .drafted").all_text_contents()) not in ("", page.inner_text(".answer pre"))
    for chart in "speed", "acceptance", "planner":
        expect(page.locator(f"#{chart} rect").first).to_be_visible()
    expect(page.locator("#acceptance output")).to_have_text(re.compile(r"\d+%"))
    page.screenshot(path=tmp_path / "page.png")


def test_model_text_stays_text(page, scripted):
    markup = '<img src="x" onerror="document.title=1"><script>document.title=2</script> &amp; 🦊'
    links = "[a](javascript:alert(1)) [b](/metrics) ![c](http://images.invalid/c.png) <https://x.invalid/?a=1&b=2>"
    page.goto(scripted.url)
    ask(page, scripted, markup, f"{markup}\n</think>\n\n{markup}\n\n{links}\n\n```html\n{markup}\n```")
    assert page.locator("#chat :is(.user, .text, .answer > :first-child, pre)").all_text_contents() == [markup] * 4
    assert (page.locator("#chat img, #chat script").count(), page.title()) == (0, "Outrider")
    addresses = [link.get_attribute("href") for link in page.locator("#chat a").all()]
    assert addresses == ["http://images.invalid/c.png", "https://x.invalid/?a=1&b=2"]
    expect(page.locator(".answer")).to_contain_text("[a](javascript:alert(1)) [b](/metrics)")


def test_markdown_is_shown_and_copied_as_written(page, scripted):
    code = 'func main() {\n\tif a < b && c {\n\t\tprint("it\'s &amp;")\n\t}\n}'
    reply = "# Plan\n\n3. **Bold** and `a<b`\n   - inner\n\n> quoted\n\n| x | y |\n| - | -: |\n| 1 | 2 |\n\n"
    reply += f"```go\n{code}\n```"
    open_without_thinking(page, scripted.url)
    ask(page, scripted, "Go.", reply)
    shown = {"h2": "Plan", "ol[start='3'] strong": "Bold", "li code": "a<b", "li li": "inner", "blockquote": "quoted"}
    for selector, text in (shown | {"td.right": "2", "pre": code, "pre .hljs-keyword": "func"}).items():
        assert page.locator(f".answer {selector}").first.text_content() == text
    page.get_by_role("button", name="Copy code").click()
    assert clipboard(page) == code
    page.get_by_role("button", name="Copy", exact=True).last.click()
    assert clipboard(page) == reply


def test_text_too_deep_to_parse_is_shown_plain(page, scripted):
    open_without_thinking(page, scripted.url)
    ask(page, scripted, "Quote.", ">" * 12000 + " end")
    expect(page.locator(".answer")).to_contain_text("end")


def test_retry_and_edit_replace_turns_only_if_a_reply_comes(page, scripted):
    open_without_thinking(page, scripted.url)
    ask(page, scripted, "One.", "Uno.")
    ask(page, scripted, "Two.", "Dos.")
    scripted.say("", failure="out of memory")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_have_text("out of memory")
    expect(page.locator(".answer")).to_have_text(["Uno.", "Dos."])
    scripted.say("Zwei.")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".answer")).to_have_text(["Uno.", "Zwei."])
    assert "Dos." not in scripted.request["prompt"]

    page.get_by_label("Message").fill("Half typed")
    page.get_by_role("button", name="Edit", exact=True).first.click()
    expect(page.get_by_label("Message")).to_have_value("One.")
    scripted.say("", failure="busy")
    send(page, "Three.")
    expect(page.get_by_role("alert")).to_have_text("busy")
    expect(page.locator(".user")).to_have_text(["One.", "Two."])
    scripted.say("Tres.")
    page.keyboard.press("Enter")
    expect(page.locator(".user, .answer")).to_have_text(["Three.", "Tres."])
    expect(page.get_by_label("Message")).to_have_value("Half typed")


def test_chats_and_their_system_prompts_survive_a_reload(page, scripted):
    open_without_thinking(page, scripted.url)
    page.get_by_label("System prompt").fill("Be brief.")
    ask(page, scripted, "One.", "Uno.")
    assert "system\nBe brief." in scripted.request["prompt"]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#chats option")).to_have_text(["Untitled", "One."])
    page.get_by_label("System prompt").fill("Be long.")
    ask(page, scripted, "Two.", "Dos.")
    expect(page.locator("#chats option")).to_have_text(["Two.", "One."])

    page.reload()
    expect(page.locator(".user, .answer")).to_have_text(["Two.", "Dos."])
    page.get_by_label("Saved chats").select_option(label="One.")
    expect(page.locator(".user, .answer")).to_have_text(["One.", "Uno."])
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#chats option")).to_have_text(["Untitled", "Two."])


def test_history_stop_and_errors(page, scripted):
    open_without_thinking(page, scripted.url)
    scripted.say("on and ", endless=True, delay_ms=20)
    send(page, "First.")
    expect(page.locator(".answer")).to_contain_text("on and on")
    page.get_by_role("button", name="Stop").click()
    wait_for(lambda: metrics(scripted.url)["outrider_requests_running"] == 0)

    scripted.say("", failure="out of memory")
    send(page, "Second.")
    expect(page.get_by_role("alert")).to_have_text("out of memory")
    expect(page.get_by_label("Message")).to_have_value("Second.")
    assert re.search(r"First\..*on and on.*Second\.", scripted.request["prompt"], re.DOTALL)

    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    scripted.say("Fresh.")
    send(page, "Third.")
    expect(page.locator(".answer")).to_have_text("Fresh.")
    assert "First." not in scripted.request["prompt"]


DROP = """([name, type, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name, {type}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
COPY_A_SQUARE = """async () => {
    const canvas = new OffscreenCanvas(200, 200);
    canvas.getContext("2d").fillRect(50, 50, 100, 100);
    await navigator.clipboard.write([new ClipboardItem({"image/png": await canvas.convertToBlob()})]);
}"""


def test_pasted_and_dropped_images_reach_the_model(page, serve, seeing_pocket, tmp_path):
    server = serve(seeing_pocket, "--ctx", "1024", "--max-tokens", "8")
    open_without_thinking(page, server.url)
    photo = page.screenshot(type="jpeg", clip={"x": 0, "y": 0, "width": 160, "height": 90})
    page.evaluate(COPY_A_SQUARE)
    page.get_by_label("Message").press("Control+V")
    expect(page.locator("#attachments img")).to_have_count(1)
    page.evaluate(DROP, ["cut.jpg", "image/jpeg", list(photo[:100])])
    expect(page.locator("#attachments img")).to_have_count(2)
    send(page, "What are these?")
    expect(page.get_by_role("alert")).to_contain_text("messages[0].content[1] is a damaged JPEG")

    page.get_by_label("Remove image 2").click()
    page.evaluate(DROP, ["photo", "", list(photo)])
    expect(page.locator("#attachments img")).to_have_count(2)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("footer")).to_contain_text("tokens")
    assert metrics(server.url)["outrider_images_encoded_total"] == 2
    page.screenshot(path=tmp_path / "images.png")
    page.reload()
    widths = "[...document.querySelectorAll('.user img')].map((image) => image.naturalWidth)"
    wait_for(lambda: page.evaluate(widths) == [200, 160])


def test_a_model_that_cannot_see_takes_no_image(page, serve, pocket_gguf):
    page.goto(serve(pocket_gguf, "--ctx", "256").url)
    expect(page.locator("#model")).to_contain_text("pocket")
    page.evaluate(DROP, ["a.png", "image/png", [1]])
    expect(page.get_by_role("alert")).to_have_text("a.png was not attached: this model cannot see images.")
