"""Fixtures for every test that runs a built program."""

import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
START_SECONDS = 120


def pytest_addoption(parser):
    parser.addoption("--build-dir", type=Path, default=ROOT / "build", help="the folder that holds `outrider`")
    parser.addoption("--require-gpu", action="store_true", help="fail the tests that would skip for want of a GPU")


@dataclass
class RunningServer:
    url: str
    process: subprocess.Popen
    log_file: Path

    @property
    def log(self):
        """All that it has written to stdout and stderr so far."""
        return self.log_file.read_text(errors="replace")

    def stop(self):
        """Asks it to shut down, and gives its exit status."""
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(timeout=30)
        finally:
            self.process.kill()


@pytest.fixture(scope="session")
def build_dir(request):
    return request.config.getoption("--build-dir").resolve()


@pytest.fixture(scope="session")
def outrider(build_dir):
    """The path of the program."""
    program = build_dir / "outrider"
    assert program.is_file(), f"{program} is not built: run ./test.sh, or name its folder with --build-dir=DIR"
    return program


@pytest.fixture(scope="session")
def pocket_gguf():
    return ROOT / "tests/data/pocket/pocket-Q4_K_M.gguf"


@pytest.fixture(scope="session")
def seeing_pocket(pocket_gguf, tmp_path_factory):
    """The pocket GGUF with the tokens of images in its spare rows, and a made-up tower beside it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tests/cli")
        from gguf_edits import EditedGguf
    model, folder = EditedGguf.read(pocket_gguf), tmp_path_factory.mktemp("seeing")
    model.keys["tokenizer.ggml.tokens"][0][4073:4076] = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
    model.keys["tokenizer.ggml.token_type"][0][4073:4076] = 3, 3, 3
    tower = [sys.executable, ROOT / "tools/make_tower.py", "tiny", "256", folder / "mmproj-BF16.gguf"]
    subprocess.run(tower, check=True)
    return model.write(folder / "pocket.gguf")


@pytest.fixture(scope="session")
def pocket_folder(build_dir, tmp_path_factory):
    """The pocket GGUF, dequantised into a BF16 safetensors folder."""
    parent = tmp_path_factory.mktemp("models")
    subprocess.run([build_dir / "write_test_models", parent, "pocket"], cwd=ROOT, check=True)
    return parent / "pocket"


@pytest.fixture(scope="session")
def gpu(request, outrider, pocket_gguf):
    """Skips the test if there is no driver or the build has no CUDA. Any other trouble with the GPU fails it."""
    command = [outrider, "run", pocket_gguf, "--device", "cuda", "--ctx", "64", "-n", "1"]
    probe = subprocess.run(command, input="Hi", capture_output=True, text=True, check=False)
    absent = re.search(r"(no NVIDIA driver|this build has no CUDA support).*", probe.stderr)
    if absent and not request.config.getoption("--require-gpu"):
        pytest.skip(absent.group())
    assert probe.returncode == 0, probe.stderr


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    """start_server(*argv) runs a program that prints its loopback URL once it is ready, until the module ends."""
    servers = []

    def start(*argv):
        log_file = tmp_path_factory.mktemp("server") / "log"
        with log_file.open("wb") as log:
            process = subprocess.Popen(list(map(str, argv)), cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = RunningServer("", process, log_file)
        servers.append(server)
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(r"http://127\.0\.0\.1:\d+(?=\D)", server.log)):
            assert process.poll() is None, f"the server ended with status {process.returncode}:\n{server.log}"
            assert time.monotonic() < deadline, f"the server did not start in {START_SECONDS} s:\n{server.log}"
            time.sleep(0.05)
        server.url = found.group()
        return server

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="module")
def serve(outrider, start_server):
    """serve(model, *flags) starts `outrider serve` on a free port."""
    return lambda model, *flags: start_server(outrider, "serve", model, "--port", "0", *flags)
