"""The installed copy and the packages, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

QUESTION = "Rename x to item in this code:\n\n```python\ndef f(x):\n    return x + 1\n```"


def run(*command, cwd=None, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    """An installation that was moved afterwards, as an unpacked archive is."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_dir, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def answer(prefix, pocket_gguf):
    flags = ["--temperature", "0", "--ctx", "1024", "-p", QUESTION]
    return run(prefix / "bin/outrider", "run", pocket_gguf, *flags, cwd=prefix, CUDA_VISIBLE_DEVICES="")


def test_without_a_gpu_the_program_takes_the_cpu_and_says_why(answer):
    assert "item" in answer.stdout
    assert "running on the CPU: " in answer.stderr


def test_the_example_builds_against_it_and_answers_alike(prefix, answer, pocket_gguf, tmp_path):
    example = prefix / "share/doc/outrider/examples/ask"
    run("cmake", "-G", "Ninja", "-S", example, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    asked = run(tmp_path / "ask", pocket_gguf, QUESTION, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert asked.stdout.strip() == answer.stdout.strip()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="there is no systemd here")
def test_systemd_accepts_the_unit(prefix, tmp_path):
    """systemd looks for the program only in the system's folders, so the copy that is checked names a link to it."""
    (tmp_path / "outrider").symlink_to(prefix / "bin/outrider")
    text = (prefix / "lib/systemd/system/outrider.service").read_text()
    unit = tmp_path / "outrider.service"
    unit.write_text(text.replace("ExecStart=outrider ", f"ExecStart={tmp_path}/outrider "))
    assert "outrider" not in run("systemd-analyze", "verify", unit).stderr


PLUGIN_PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(plugin LANGUAGES CXX)
find_package(outrider REQUIRED)
add_library(plugin SHARED plugin.cpp)
target_link_libraries(plugin PRIVATE outrider::outrider)
"""
PLUGIN = """
#include <outrider/outrider.h>

#include <iostream>

extern "C" void ask(const char* model, const char* question) {
  outrider::LlmOptions options;
  options.context_tokens = 1024;
  outrider::ChatRequest request;
  request.messages.push_back({outrider::ChatMessage::Role::User, question});
  request.temperature = 0;
  const outrider::Llm llm(model, options);
  outrider::ChatStream reply = llm.submit(request);
  while (const auto piece = reply.next()) {
    if (!piece->is_reasoning) std::cout << piece->text << std::flush;
  }
}
"""


def test_it_links_into_a_shared_object_that_python_can_load(prefix, answer, pocket_gguf, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PLUGIN_PROJECT)
    (tmp_path / "plugin.cpp").write_text(PLUGIN)
    run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ask(*map(str.encode, sys.argv[2:]))"
    plugin = tmp_path / "build/libplugin.so"
    asked = run(sys.executable, "-c", script, plugin, pocket_gguf, QUESTION, CUDA_VISIBLE_DEVICES="")
    assert asked.stdout.strip() == answer.stdout.strip()


def files_below(folder):
    return {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()}


def test_the_archive_holds_the_installation(build_dir, prefix, tmp_path):
    run("cpack", "-G", "TGZ", "-B", tmp_path, cwd=build_dir)
    [archive] = tmp_path.glob("outrider-*.tar.gz")
    with tarfile.open(archive) as tar:
        assert {Path(*Path(entry.name).parts[1:]) for entry in tar if entry.isfile()} == files_below(prefix)


@pytest.mark.skipif(not all(map(shutil.which, ["dpkg-shlibdeps", "file"])), reason="a .deb needs dpkg-dev and file")
def test_the_deb_depends_on_its_libraries_and_on_no_driver(build_dir, prefix, tmp_path):
    run("cpack", "-G", "DEB", "-B", tmp_path, cwd=build_dir)
    [deb] = tmp_path.glob("outrider_*.deb")
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    for package in "ca-certificates", "libcurl4", "libedit2", "libspdlog", "libutf8proc", "libprometheus-cpp-core":
        assert package in depends
    assert "nvidia" not in depends
    assert "cuda" not in depends
    run("dpkg-deb", "--extract", deb, tmp_path / "root")
    assert files_below(tmp_path / "root/usr") == files_below(prefix)
    assert run(tmp_path / "root/usr/bin/outrider", "--version").stdout.startswith("outrider ")
