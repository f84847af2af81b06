"""Ranks in separate processes: the text of one device, and what happens when a rank is refused or lost."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import namespaces
import pytest

ROOT = Path(__file__).resolve().parents[2]
SECRET = "only for this test, and long enough"
LEADER = f"{namespaces.address(0)}:29650"
TIMEOUT = 4  # seconds of silence
SMALL = ["--threads", "1", "--ctx", "2048", "--max-requests", "4", "--draft-tokens", "2", "--draft-tree", "4"]
SPLITS = {"layers": [], "tensors": ["--tensor-parallel"], "experts": ["--expert-parallel", "--tensor-parallel"]}
# Random weights draft right only where the noise decides, which it does at this temperature.
SAMPLING = {"temperature": 1.5, "top_k": 0, "top_p": 1, "ignore_eos": True, "logprobs": 2}
CODE = "".join(f"def f{n}(items):\n    return sum(item * {n} for item in items)\n" for n in range(10))


def split_flags(split, ranks):
    return [*SPLITS[split], str(ranks)] if SPLITS[split] else []


def post(url, **body):
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(SAMPLING | body).encode())
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=100)


def complete(url, prompt, seed, tokens):
    with post(url, prompt=prompt, seed=seed, max_tokens=tokens) as reply:
        return json.load(reply)


def converse(url, tokens=16):
    """One prompt alone, and then a batch of which two begin with it."""
    first = complete(url, CODE * 2, 1, tokens)
    with ThreadPoolExecutor() as pool:
        prompts = [CODE * 2 + "def g(", CODE * 2 + "class A:", "import os\n"]
        return [first, *pool.map(lambda prompt: complete(url, prompt, 2, tokens), prompts)]


def expect_same(replies, expected):
    assert [reply["choices"] for reply in replies] == [reply["choices"] for reply in expected]
    assert all(len(reply["choices"][0]["logprobs"]["token_logprobs"]) > 0 for reply in replies)
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
    drafted, accepted = (sum(reply["timings"][key] for reply in replies) for key in ("draft_n", "draft_n_accepted"))
    assert 0 < accepted < drafted


class Node:
    def __init__(self, argv, log_file, machine=None, **variables):
        self.log_file = log_file
        with log_file.open("wb") as log, machine.entered() if machine else contextlib.nullcontext():
            self.process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | variables
            )

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def wait_for(self, pattern):
        deadline = time.monotonic() + 120
        while not (found := re.search(pattern, self.log)):
            assert self.process.poll() is None or re.search(pattern, self.log), self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)
        return found.group(1)

    @property
    def url(self):
        return self.wait_for(r"listening on (http://\S+)\n")

    def expect_end(self, status, words=""):
        assert self.process.wait(timeout=30) == status, self.log
        assert words in self.log


@pytest.fixture
def start(outrider, tmp_path):
    """start(model, *flags) starts `outrider serve`, and does not wait."""
    nodes = []

    def start_node(model, *flags, program=outrider, secret=SECRET, **where):
        secret_file = tmp_path / f"secret{len(nodes)}"
        secret_file.write_bytes(secret.encode())
        argv = [program, "serve", model, "--port", "0", *SMALL, "--rank-secret-file", secret_file, *flags]
        nodes.append(Node(argv, tmp_path / f"log{len(nodes)}", **where))
        return nodes[-1]

    yield start_node
    for node in nodes:
        node.process.kill()
        node.process.wait()


def as_node(rank, nodes, leader=LEADER, device="cpu"):
    return ["--device", device, "--nodes", str(nodes), "--node-rank", str(rank), "--leader", leader]


def start_all(start, machines, model, *flags):
    return [start(model, *as_node(i, len(machines)), *flags, machine=each) for i, each in enumerate(machines)]


@pytest.fixture(scope="module")
def fourfold(build_dir, tmp_path_factory):
    """Random weights that four ranks can share, with the pocket model's tokenizer."""
    folder = tmp_path_factory.mktemp("models") / "fourfold"
    subprocess.run([build_dir / "write_test_models", folder.parent, folder.name], cwd=ROOT, check=True)
    for file in (ROOT / "tests/data/pocket/folder").glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def alone(serve, pocket_gguf, fourfold):
    """For each number of ranks, a model and its replies on one device."""
    models = {2: pocket_gguf, 4: fourfold}
    return {ranks: (model, converse(serve(model, *SMALL, "--device", "cpu").url)) for ranks, model in models.items()}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("split", SPLITS)
def test_machines_give_the_text_of_one(start, alone, split, ranks):
    machines = namespaces.network(ranks)
    model, expected = alone[ranks]
    nodes = start_all(start, machines, model, *split_flags(split, ranks))
    with machines[0].entered():
        expect_same(converse(nodes[0].url), expected)
    assert f"rank {ranks - 1} of {ranks} has" in nodes[0].log
    nodes[0].process.terminate()
    for node in nodes:
        node.expect_end(0)


def test_two_machines_may_each_have_two_ranks(start, alone):
    machines = namespaces.network(2)
    model, expected = alone[4]
    nodes = start_all(start, machines, model, "--tensor-parallel", "4")
    with machines[0].entered():
        expect_same(converse(nodes[0].url), expected)


def children(node):
    tasks = Path(f"/proc/{node.process.pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def test_one_machine_needs_no_launcher_and_stays_on_loopback(start, alone):
    machine, _ = namespaces.network(2)
    model, expected = alone[2]
    leader = start(model, "--device", "cpu", "--devices", "0,1", machine=machine)
    with machine.entered():
        url = leader.url
        [child] = children(leader)
        # A terminal or systemd signals every process, and the leader alone decides when ranks end.
        os.kill(child, signal.SIGTERM)
        expect_same(converse(url), expected)
        sockets = Path("/proc/thread-self/net/tcp").read_text().splitlines()[1:]
    assert {line.split()[1].partition(":")[0] for line in sockets} == {"0100007F"}
    os.kill(child, signal.SIGKILL)
    leader.expect_end(1, "rank 1 closed the connection")


def test_run_takes_the_same_flags(outrider, pocket_gguf):
    def run(*flags):
        argv = [outrider, "run", pocket_gguf, "--device", "cpu", "--threads", "1", "-n", "12", "--seed", "3", *flags]
        return subprocess.run(argv, input="Write a Python function f.", capture_output=True, text=True, check=True)

    split = run("--tensor-parallel", "2")
    assert "2 ranks" in split.stderr
    assert split.stdout == run().stdout != ""


@pytest.mark.parametrize("fault", ["killed", "stopped", "cut off"])
def test_a_lost_rank_is_named_and_all_end_with_no_wrong_token(start, alone, fault):
    ranks = 4 if fault == "killed" else 2
    machines = namespaces.network(ranks)
    model, lost = alone[ranks][0], ranks // 2
    nodes = start_all(start, machines, model, "--tensor-parallel", str(ranks), "--rank-timeout", str(TIMEOUT))
    reference = start(model, "--device", "cpu", machine=machines[0])
    events = []
    with machines[0].entered():
        url = nodes[0].url
        if fault == "killed":
            time.sleep(TIMEOUT + 2.5)  # an idle group must outlast both time limits
        with post(url, prompt="def f(", seed=1, max_tokens=2000, stream=True) as reply:
            for line in filter(lambda line: line.startswith(b"data: {"), reply):
                events.append(json.loads(line[6:]))
                if len(events) != 5:
                    continue
                began = time.monotonic()
                if fault == "cut off":
                    machines[0].ip(f"link set port{lost} down")
                else:
                    nodes[lost].process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        assert time.monotonic() - began < TIMEOUT + 2
        pieces = [event["choices"][0] for event in events[:-1]]
        sent = [value for piece in pieces if piece["logprobs"] for value in piece["logprobs"]["token_logprobs"]]
        right = complete(reference.url, "def f(", 1, len(sent))["choices"][0]
    assert sent == right["logprobs"]["token_logprobs"] != []
    assert right["text"].startswith("".join(piece["text"] for piece in pieces))
    how = "closed the connection" if fault == "killed" else "has stopped answering"
    verdict = f"rank {lost} ({namespaces.address(lost)}) {how}"
    assert verdict in events[-1]["error"]["message"]
    for node in nodes[:lost] + nodes[lost + 1 :]:
        node.expect_end(1, verdict)
    if fault != "killed":
        nodes[lost].process.send_signal(signal.SIGCONT)
        nodes[lost].expect_end(1)


def test_only_the_secret_admits_a_rank_and_strangers_change_nothing(start, pocket_gguf):
    first, second = namespaces.network(2)
    leader = start(pocket_gguf, *as_node(0, 2), machine=first)
    wrong = start(pocket_gguf, *as_node(1, 2), machine=second, secret=SECRET + "!")
    wrong.expect_end(1, f"the leader at {LEADER} has another secret")
    with second.entered(), socket.create_connection((namespaces.address(0), 29650)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        leader.wait_for("(it is not an Outrider rank)")
    assert f"a caller from {namespaces.address(1)} may not join: it has another secret" in leader.log
    # The file is as Notepad saves it.
    start(pocket_gguf, *as_node(1, 2), machine=second, secret=f"\ufeff{SECRET}\r\n")
    with first.entered():
        assert complete(leader.url, "def", 1, 2)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("host", "reachable"), [("localhost", False), ("127.0.1.1", False), (namespaces.address(0), True)]
)
def test_a_leader_on_loopback_says_that_no_other_machine_can_join(start, pocket_gguf, host, reachable):
    first, _ = namespaces.network(2)
    leader, _ = (start(pocket_gguf, *as_node(rank, 2, f"{host}:29650"), machine=first) for rank in range(2))
    assert leader.url
    assert ("no other machine can reach" not in leader.log) == reachable


@pytest.mark.parametrize("other", ["build", "model", "--draft", "--nodes"])
def test_a_rank_that_differs_is_refused_by_name(start, outrider, pocket_gguf, tmp_path, other):
    first, second = namespaces.network(2)
    program, model, flags = outrider, pocket_gguf, as_node(1, 3 if other == "--nodes" else 2)
    if other == "build":
        program = Path(shutil.copy(outrider, tmp_path))
        program.write_bytes(outrider.read_bytes().replace(b"Each command has its own", b"Each command has its OWN"))
    if other == "model":
        # It has the same names and shapes, as a fine-tune does. The last tensor is a norm.
        model = tmp_path / "tuned.gguf"
        model.write_bytes(pocket_gguf.read_bytes()[:-64] + bytes(64))
    if other == "--draft":
        flags += ["--draft", ROOT / "tests/data/drafts/pocket-dflash"]
    nodes = start(pocket_gguf, *as_node(0, 2), machine=first), start(model, *flags, program=program, machine=second)
    words = {"build": "runs another build", "--nodes": "has --nodes 3"}.get(other, f"has another {other}")
    for node in nodes:
        node.expect_end(1, f"rank 1 ({namespaces.address(1)}) {words}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--nodes", "2"], "--nodes needs --rank-secret-file"),
        (["--node-rank", "1"], "--node-rank must be below --nodes"),
        (["--devices", "0,1,2", "--tensor-parallel", "2"], "--tensor-parallel is 2, but --nodes and --devices make 3"),
        (["--expert-parallel"], "--expert-parallel needs several ranks"),
        (["--devices", "0,1", "--cache-dir", "."], "--cache-dir cannot be used with several ranks"),
        (["--tensor-parallel", "4"], "cannot split this model over 4 ranks"),
        (["--nodes", "2", "--idle-unload", "1m"], "with --nodes one model stays loaded"),
    ],
)
def test_what_cannot_work_is_refused_by_name(outrider, pocket_gguf, tmp_path, flags, words):
    argv = [outrider, "serve", pocket_gguf, "--port", "0", "--device", "cpu", "--threads", "1", *flags]
    ended = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert ended.returncode != 0
    assert words in ended.stderr


@pytest.fixture(scope="module")
def nccl(gpu):
    """Variables by which NCCL is found, and takes two processes on one GPU for two machines."""
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    folders = [f"{folder}/lib" for folder in package.submodule_search_locations] if package else []
    if not folders and "libnccl.so.2" not in subprocess.getoutput("/sbin/ldconfig -p"):
        pytest.skip("NCCL is not installed")
    path = ":".join([*folders, os.environ.get("LD_LIBRARY_PATH", "")])
    shared = {"LD_LIBRARY_PATH": path, "NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    return [shared | {"NCCL_HOSTID": f"machine{rank}"} for rank in range(2)]


def free_leader():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


# The processes take turns on the card, so an exchange takes milliseconds. Every step size recurs, and so is a graph.
@pytest.mark.parametrize("split", SPLITS)
def test_nccl_in_graphs_gives_the_text_of_one_gpu(start, nccl, pocket_gguf, split):
    leader = free_leader()
    flags = ["--cache-tokens", "4096", "--prefix-device-mb", "16"]
    reference = start(pocket_gguf, "--device", "cuda", *flags)
    flags += split_flags(split, 2)
    nodes = [start(pocket_gguf, *as_node(i, 2, leader, "cuda"), *flags, **nccl[i]) for i in range(2)]
    expect_same(converse(nodes[0].url, 8), converse(reference.url, 8))
    if split != "tensors":
        nodes[0].process.terminate()
        for node in nodes:
            node.expect_end(0)
        return
    # The leader's kernels are then left waiting for a rank that is gone.
    with post(nodes[0].url, prompt="def f(", max_tokens=2000, stream=True) as reply:
        reply.readline()
        nodes[1].process.kill()
        assert b"rank 1 (127.0.0.1) closed the connection" in reply.read()
    nodes[0].expect_end(1)


def test_a_cpu_may_not_join_a_gpu(start, nccl, pocket_gguf):
    leader = free_leader()
    nodes = [start(pocket_gguf, *as_node(i, 2, leader, name), **nccl[i]) for i, name in enumerate(["cuda", "cpu"])]
    for node in nodes:
        node.expect_end(1, "rank 1 (127.0.0.1) has another kind of device")
