"""A model's slips and quoted tags, through the official SDKs. tests/chat has the many kinds."""

import pytest
from sdk_chats import WRITE_FILE, call_text

HEAD = "<tool_call>\n<function=write_file>\n<parameter=path>\na.txt\n"
CONTENT = "<parameter=content>\nhello\n</parameter>\n"


@pytest.mark.parametrize(
    "written",
    [
        HEAD + CONTENT + "</function>\n</function>\n</tool_call>",
        "<tool_call>\n{'name': 'write_file', 'arguments': {'path': 'a.txt', 'content': 'hello'}}\n</tool_call>",
        HEAD.removeprefix("<tool_call>\n") + "</path>\n" + CONTENT + "</function>\n</tool_call>",
    ],
    ids=["left open and doubled", "JSON", "no opening tag"],
)
def test_a_slip_gives_the_call_that_was_meant(scripted, new_chat, written):
    scripted.say("Saving.\n\n" + written)
    answer = new_chat(scripted.url, tools=(WRITE_FILE,)).ask("Go.", thinking=False)
    assert (answer.text, answer.end) == ("Saving.", "tool_calls")
    assert answer.calls == [("write_file", {"path": "a.txt", "content": "hello"})]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_file_that_shows_a_call_stays_whole(scripted, new_chat, choice):
    file = f"Write\n{call_text('write_file', path='b', content='c')}\nand end with </parameter> and </tool_call>."
    scripted.say(call_text("write_file", content=file, path="a.md"))
    answer = new_chat(scripted.url, tools=(WRITE_FILE,)).ask("Go.", thinking=False, choice=choice)
    assert answer.calls == [("write_file", {"content": file, "path": "a.md"})]
