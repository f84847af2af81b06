"""`outrider run` and `outrider bench` with the pocket model."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import pexpect
import pytest

CODE = """```python
def total_price(items, tax):
    total = 0
    for item in items:
        total += item.price * item.count
    return round(total * (1 + tax), 2)
```"""
RENAME = "Rename tax to rate in this code:"
RENAMED = CODE.replace("tax", "rate") + "\n"


@pytest.fixture
def call(outrider, pocket_gguf):
    def call(command, *flags, **options):
        options = {"stdout": subprocess.PIPE, "check": True} | (options or {"input": ""})
        words = [outrider, command, pocket_gguf, "--ctx", "1024", *flags]
        return subprocess.run(words, stderr=subprocess.PIPE, text=True, timeout=300, **options)

    return call


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(call):
    done = call("run", "-p", f"{RENAME}\n\n{CODE}", "--temperature", "0")
    assert done.stdout == RENAMED
    assert "Only tax changes." in done.stderr
    assert re.search(r"prompt 78 tokens.*tok/s.*drafts accepted", done.stderr.splitlines()[-1])


def test_a_draft_for_another_model_is_refused_in_one_line(call):
    draft = Path(__file__).parent.parent / "data/drafts/random/dflash"
    done = call("run", "-p", "Hi", "--draft", draft, input="", check=False)
    assert done.returncode == 1
    assert re.fullmatch(r".*for another model: it needs a hidden size of 64, and the model has 256\n", done.stderr)


def test_piped_text_is_the_prompt_or_follows_it(call):
    as_windows_saves_it = "\ufeff" + CODE.replace("\n", "\r\n") + "\r\n"
    for done in (
        call("run", "--temperature", "0", input=f"{RENAME}\n\n{CODE}\n"),
        call("run", "--temperature", "0", "-p", RENAME, input=as_windows_saves_it),
    ):
        assert done.stdout == RENAMED
        assert "prompt 78 tokens" in done.stderr


@pytest.mark.parametrize("early", ["", "def "])
def test_a_slow_pipe_is_waited_for_aloud(outrider, pocket_gguf, early):
    words = [outrider, "run", pocket_gguf, "--ctx", "256", "-n", "1", "--raw", "-p", "def add("]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdin.write(early)
        process.stdin.flush()
        assert "waiting for the end of standard input" in process.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        log = process.communicate("1" * 100)[1]
    assert int(re.search(r"prompt (\d+) tokens", log)[1]) > 100


def test_the_seed_that_is_shown_repeats_the_answer_without_speculation(call):
    flags = ["-p", "Write a Python function walk. List a folder.", "--no-think", "-n", "40", "--temperature", "1"]
    first = call("run", *flags, "--draft-tokens", "3")
    again = call("run", *flags, "--spec", "off", "--seed", re.search(r"seed (\d+)", first.stderr)[1])
    assert again.stdout == first.stdout != ""


def test_an_empty_prompt_or_a_full_disk_is_an_error(call):
    empty = call("run", input="\n", check=False)
    assert (empty.returncode, "the prompt is empty" in empty.stderr) == (2, True)
    with Path("/dev/full").open("w") as full:
        done = call("run", "--no-think", "--temperature", "0", input=f"{RENAME}\n\n{CODE}", stdout=full, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "outrider: cannot write the output: No space left on device"


class Chat:
    def __init__(self, *words):
        self.terminal = pexpect.spawn(str(words[0]), list(map(str, words[1:])), encoding="utf-8", timeout=60)
        self.terminal.expect("leaves.\r\n> ")

    def type(self, keys):
        """Gives all that is shown up to the next prompt."""
        self.terminal.send(keys)
        self.terminal.expect_exact("\n> ")
        return self.terminal.before.replace("\r\n", "\n")

    def prompt_tokens(self, keys):
        return int(re.search(r"prompt (\d+) tokens", self.type(keys))[1])

    def leave(self, keys):
        self.terminal.send(keys)
        self.terminal.expect(pexpect.EOF)
        return self.terminal.wait()


def test_a_chat_remembers_edits_and_takes_a_paste(outrider, pocket_gguf):
    chat = Chat(outrider, "run", pocket_gguf, "--ctx", "512", "--temperature", "0", "-n", "80")
    shown = chat.type(f"{RENAME}\n\n{CODE}\n".replace("\n", "\r"))
    assert RENAMED in shown
    assert "prompt 78 tokens" in shown
    with_history = chat.prompt_tokens("Explain né\r")
    chat.type("/clear\r")
    alone = chat.prompt_tokens("\x1b[A\x1b[A\r")
    assert with_history > alone + 78
    assert "send less, or /clear" in chat.type("x y " * 300 + "\r")
    chat.type("/clear\r")
    assert chat.prompt_tokens("Explain néé\x7f\r") == alone
    assert chat.leave("/exit\r") == 0


def test_chat_commands_never_reach_the_model(outrider, pocket_gguf):
    chat = Chat(outrider, "run", pocket_gguf, "--ctx", "512", "--temperature", "0", "-n", "4", "--threads", "1")
    assert all(word in chat.type("/help\r") for word in ["/system", "/think", "/save", "/load", "/clear", "/exit"])
    for typed, advice in [("/sav x", "did you mean /save?"), ("/set nothink", "see /help"), ("/think x", "expected")]:
        shown = chat.type(typed + "\r")
        assert advice in shown
        assert "prompt" not in shown
    assert "no reply yet" in chat.type("/figures\r")
    figures = chat.type("Hi\r").splitlines()[-1]
    assert re.fullmatch(r"prompt \d+ tokens \| reply 4 tokens, [\d.]+ tok/s \| [^|]+", figures)
    assert len(figures) < 80
    plain = int(figures.split()[1])

    def after(command):
        chat.type("/clear\r")
        chat.type(command + "\r")
        return chat.prompt_tokens("Hi\r")

    assert after("/system Answer in Norwegian.") > plain
    assert "Answer in Norwegian." in chat.type("/system\r")
    assert after("/system none") == plain
    assert after("/think off") > plain, "the prompt closes the reasoning"
    assert after("/think on") == plain
    assert chat.prompt_tokens("/etc/hosts is what?\r") < chat.prompt_tokens(" /help\r")
    assert chat.leave("/exit\r") == 0


def test_a_saved_chat_goes_on_and_no_other_file_is_overwritten(outrider, pocket_gguf, tmp_path):
    saved, notes = tmp_path / "my chat.json", tmp_path / "notes.txt"
    notes.write_text("mine")
    flags = ["--ctx", "512", "--temperature", "0", "-n", "12", "--threads", "1"]
    chat = Chat(outrider, "run", pocket_gguf, *flags, "-s", 'Say "né".')
    chat.type("Explain lists.\r")
    assert "saved 3 messages" in chat.type(f"/save '{saved}' \r")
    assert "left alone" in chat.type(f"/save {notes}\r")
    assert "not a saved chat" in chat.type(f"/load {notes}\r")
    assert "No such file" in chat.type(f"/save {tmp_path}/absent/chat.json\r")
    expected = chat.prompt_tokens("More.\r")
    assert chat.leave("/exit\r") == 0
    assert (notes.read_text(), saved.stat().st_mode & 0o077) == ("mine", 0)
    assert json.loads(saved.read_text())["messages"][0] == {"role": "system", "content": 'Say "né".'}

    saved.write_text("\ufeff" + saved.read_text(), newline="\r\n")
    later = Chat(outrider, "run", pocket_gguf, *flags)
    later.type(f"/load {saved}\r")
    assert later.prompt_tokens("More.\r") == expected
    assert "saved 5 messages" in later.type(f"/save {saved}\r")
    assert later.leave("/exit\r") == 0


def test_show_describes_a_model_and_its_template_can_be_given_back(outrider, pocket_gguf, call, tmp_path):
    def show(*flags):
        return subprocess.run(
            [outrider, "show", pocket_gguf, *flags], capture_output=True, text=True, check=True
        ).stdout

    reader = gguf.GGUFReader(pocket_gguf)
    architecture = reader.fields["general.architecture"].contents()
    found = {line[:16].strip(): line[16:] for line in show().splitlines()}
    assert found["architecture"].startswith(architecture)
    assert found["context"] == f"{reader.fields[architecture + '.context_length'].contents()} tokens"
    assert f"in {len(reader.tensors)} tensors" in found["weights"]
    assert found["MTP"] == "yes"

    template = tmp_path / "template.jinja"
    template.write_text(show("--template"))
    assert template.read_text().strip() == reader.fields["tokenizer.chat_template"].contents().strip()
    flags = ["--temperature", "0", "--chat-template", template, "-p", f"{RENAME}\n\n{CODE}"]
    assert call("run", *flags).stdout == RENAMED
    template.write_text("{% if %}")
    broken = call("run", *flags, input="", check=False)
    assert (broken.returncode, "with --chat-template" in broken.stderr) == (2, True)


def test_ctrl_c_stops_the_answer_and_not_the_chat(outrider, pocket_gguf):
    endless = ["--raw", "--ctx", "16384", "--temperature", "0", "--spec", "off"]
    chat = Chat(outrider, "run", pocket_gguf, *endless)
    chat.terminal.send("0, 0, 0, 0, 0, 0, 0, 0,\r")
    chat.terminal.expect(r"(0, ){20}")
    assert "stopped\n" in chat.type("\x03")
    chat.terminal.send("half a thought")
    chat.terminal.expect("thought")
    assert "prompt" not in chat.type("\x03")
    assert chat.leave("\x04") == 0


def test_bench_compares_arms_on_built_in_and_own_prompts(call, tmp_path):
    (tmp_path / "own.txt").write_text(f"{RENAME}\n\n{CODE}\n")
    done = call(
        *("bench", "--json", "--arms", "off,auto,mtp:3", "--workload", "code", "--prompt-file", tmp_path / "own.txt"),
        *("--concurrency", "1,2", "--prefill", "64,4096", "--decode-at", "64", "-n", "32", "--repeat", "2"),
    )
    assert "skipping prefill of 4096 tokens" in done.stderr
    report = json.loads(done.stdout)
    assert [(row["tokens"], row["arm"]) for row in report["prefill"]] == [(64, "off"), (64, "auto"), (64, "mtp:3")]
    assert all(row["same_text"] for row in report["decode"])
    rows = {(row["workload"], row["context"], row["requests"], row["arm"]): row for row in report["decode"]}
    assert len(rows) == 2 * 3 * 3
    plain, drafted = rows["own", 0, 1, "off"], rows["own", 0, 1, "mtp:3"]
    assert (plain["drafted"], plain["tokens_per_round"], plain["gain"]) == (0, 1, None)
    assert 3 < drafted["tokens_per_round"] <= 4
    assert drafted["gain"]["total"] == pytest.approx(drafted["gain"]["tokens"] * drafted["gain"]["time"])
    assert 0 < rows["code", 0, 2, "mtp:3"]["accepted"] < rows["code", 0, 2, "mtp:3"]["drafted"]


def test_tune_times_every_routing_and_stores_nothing_for_a_cpu(outrider, pocket_gguf, tmp_path):
    file = tmp_path / "tuning.json"
    words = [outrider, "tune", pocket_gguf, "--device", "cpu", "--repeat", "1", "--tuning", file]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300, check=True)
    for routing in ("concentrated", "skewed", "independent"):
        assert re.search(rf"^ *128 +{routing} +\d+\.\d ", done.stdout, re.MULTILINE)
    assert "nothing is stored" in done.stderr
    assert not file.exists()


def test_doctor_reports_on_the_machine_and_the_model(call, outrider):
    def findings(done):
        return {line[:16].strip(): line[16:] for line in done.stdout.splitlines()}

    machine = findings(subprocess.run([outrider, "doctor"], stdout=subprocess.PIPE, text=True, check=True))
    assert re.match(r"\d+\.\d GB/s with 1", machine["host reads"])
    assert re.match(r"none: \w|.*compute capability", machine["GPU"])
    assert "model" not in machine
    assert re.match(r"unsloth/\S+:\S+ \(\d|nothing", machine["recommended"])

    found = findings(call("doctor", "--device", "cpu", "--spec", "lookup", "--threads", "1024", "--draft", "./absent"))
    assert "context 1024" in found["memory plan"]
    assert "not 1024" in found["note"]
    assert (found["mtp drafter"], found["lookup drafter"]) == ("off: --spec leaves it out", "can run")
    assert re.match("cannot run: .*absent", found["block drafter"])
    assert re.match(r"up to \d+\.\d tok/s", found["expected speed"])
    assert float(found["measured speed"].split()[0]) > 0
