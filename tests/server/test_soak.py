import subprocess
import sys
from pathlib import Path


def soak(*arguments):
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--seconds", "3", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(outcome in run.stdout for outcome in ["right text", "refused", "hung up while waiting", "awkward"])


def test_a_short_soak_of_the_server_alone(build_dir, pocket_gguf, tmp_path):
    soak("--", build_dir / "scripted_server", pocket_gguf, tmp_path)


def test_a_short_soak_with_the_pocket_model(outrider, pocket_gguf):
    soak("--cases", "8", "--tokens", "16", "--", outrider, "serve", pocket_gguf, "--port", "0", "--ctx", "2048")
