"""A hub on loopback, and a user who has an empty home and no other hub."""

import re
import subprocess

import pytest
from mock_hub import REPO, WEIGHTS, MockHub


@pytest.fixture
def hub():
    hub = MockHub()
    hub.files = {"m-Q4_K_M.gguf": WEIGHTS}
    yield hub
    hub.close()


class User:
    def __init__(self, program, hub, home):
        self.program = program
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/", "MODELSCOPE_ENDPOINT": hub.url}

    def start(self, model=REPO, preexec_fn=None, **variables):
        return subprocess.Popen(
            [self.program, "pull", model],
            env=self.environment | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=preexec_fn,
        )

    def pull(self, *args, **variables):
        process = self.start(*args, **variables)
        path, self.said = process.communicate(timeout=60)
        assert process.returncode == 0, self.said
        return self.home / path.removesuffix("\n")

    def complaint(self, *args, **variables):
        process = self.start(*args, **variables)
        path, said = process.communicate(timeout=60)
        assert (process.returncode, path) == (1, "")
        [line] = [line for line in said.splitlines() if not line.startswith("downloading ")]
        return line

    def run(self, model, *flags, **variables):
        words = [self.program, "run", model, "-p", "Hi", "-n", "8", "--threads", "1", "--ctx", "256", *flags]
        environment = self.environment | variables
        return subprocess.run(
            words, env=environment, input="", capture_output=True, text=True, errors="replace", timeout=300
        )

    def listed(self):
        done = subprocess.run([self.program, "list"], env=self.environment, capture_output=True, text=True, check=True)
        self.said = done.stderr
        return [re.split(r"  +", line) for line in done.stdout.splitlines()]

    def partial_bytes(self):
        return sum(file.stat().st_size for file in self.cache.glob("*/blobs/*.incomplete"))


@pytest.fixture
def user(outrider, hub, tmp_path):
    return User(outrider, hub, tmp_path)
