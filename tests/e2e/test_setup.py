"""Which toolkit and which kernels tools/setup.sh chooses, on made-up machines."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SETUP = Path(__file__).resolve().parents[2] / "tools/setup.sh"
CODES = {
    "11.8": [75, 80, 86, 89, 90],
    "12.8": [75, 80, 86, 87, 89, 90, 100, 101, 120],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
}


class Machine:
    def __init__(self, folder):
        self.folder = folder
        (folder / "usr/bin").mkdir(parents=True)
        for tool in ("awk", "dirname", "grep", "paste", "sed", "sort", "uniq"):
            (folder / "usr/bin" / tool).symlink_to(shutil.which(tool))

    def write(self, path, body):
        program = self.folder / path
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)
        return program

    def toolkit(self, release, prefix=None):
        codes = " ".join(f"sm_{code}" for code in CODES[release])
        version = f"echo 'Cuda compilation tools, release {release}, V{release}.88'"
        body = f'case $1 in --version) {version};; *) printf "%s\\n" {codes};; esac'
        return self.write(f"{prefix or f'local/cuda-{release}'}/bin/nvcc", body)

    def cards(self, *capabilities, driver="13.0"):
        header = f"echo '| NVIDIA-SMI 0.0   Driver Version: 0.0   CUDA Version: {driver}     |'"
        self.write(
            "usr/bin/nvidia-smi", f'if [ $# = 0 ]; then {header}; else printf "%s\\n" {" ".join(capabilities)}; fi'
        )

    def flags(self, before="", **variables):
        script = (
            f'set -euo pipefail; source "$0"; PATH=$1/usr/bin; toolkit_folders=("$1"/local/cuda-*); {before} cuda_flags'
        )
        environment = {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in variables.items()}
        command = ["bash", "-c", script, SETUP, self.folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        self.said = done.stderr
        return dict(line.removeprefix("-D").split("=") for line in done.stdout.splitlines())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "a machine")


def test_an_old_nvcc_on_the_path_does_not_hide_a_newer_toolkit(machine):
    machine.cards("8.9")
    machine.toolkit("11.8", "usr")
    machine.toolkit("12.8")
    newest = machine.toolkit("13.0")
    assert machine.flags()["CMAKE_CUDA_COMPILER"] == str(newest)
    assert "it is CUDA 11.8, and 12.8 is the least" in machine.said


def test_the_users_variables_come_first(machine):
    machine.cards("8.6")
    usual = machine.toolkit("13.0", "usr")
    home, named = machine.toolkit("12.8", "home"), machine.toolkit("12.8", "named")
    assert machine.flags(CUDA_HOME=home.parents[1])["CMAKE_CUDA_COMPILER"] == str(home)
    assert machine.flags(CUDA_HOME=home.parents[1], CUDACXX=named)["CMAKE_CUDA_COMPILER"] == str(named)
    assert machine.flags(CUDACXX="/absent/nvcc")["CMAKE_CUDA_COMPILER"] == str(usual)
    assert "/absent/nvcc, which does not run" in machine.said


def test_a_toolkit_must_suit_the_driver(machine):
    machine.cards("8.6", driver="12.2")
    machine.toolkit("13.0")
    assert machine.flags() == {"OUTRIDER_CUDA": "OFF"}
    assert "it is CUDA 13.0, and the driver is for CUDA 12" in machine.said
    older = machine.toolkit("12.8")
    assert machine.flags()["CMAKE_CUDA_COMPILER"] == str(older)


@pytest.mark.parametrize(
    ("release", "cards", "architectures"),
    [
        ("13.0", ["9.0", "8.6", "6.1", "8.6"], "86-real;90a-real"),
        ("13.0", ["12.1"], "121-real"),
        ("12.8", ["12.1", "12.0"], "120-real"),
        ("12.8", ["10.3"], "100-real"),
        ("12.8", ["11.0"], "80-virtual"),
        ("13.0", ["13.0"], "120-virtual"),
    ],
)
def test_only_architectures_that_the_toolkit_has_are_named(machine, release, cards, architectures):
    machine.cards(*cards)
    machine.toolkit(release)
    assert machine.flags()["OUTRIDER_CUDA_ARCHITECTURES"] == architectures


@pytest.mark.parametrize("smi", [None, "echo 'Failed to initialize NVML'; exit 18", "echo 7.5"])
def test_without_a_usable_card_only_the_tests_build_kernels(machine, smi):
    machine.toolkit("13.0")
    if smi:
        machine.write("usr/bin/nvidia-smi", smi)
    assert machine.flags() == {"OUTRIDER_CUDA": "OFF"}
    assert "finds no card" in machine.said
    assert "90a-real" in machine.flags("without_a_card=$every_card")["OUTRIDER_CUDA_ARCHITECTURES"]
