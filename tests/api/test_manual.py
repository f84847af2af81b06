"""The manual, as it is installed."""

import re
import subprocess

import pytest


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """GitHub's names for its headings."""
    return {
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def links(page):
    """The file and the anchor of each link that is not to another site."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def dead_links(folder):
    return [
        f"{page.name}: {file.name}#{anchor}"
        for page in folder.rglob("*.md")
        for file, anchor in links(page)
        if not (file.exists() and file.is_relative_to(folder) and (not anchor or anchor in anchors(file)))
    ]


@pytest.fixture(scope="module")
def manual(build_dir, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("install").resolve()
    subprocess.run(["cmake", "--install", build_dir, "--prefix", prefix], check=True, capture_output=True)
    return prefix / "share/doc/outrider"


def test_no_link_is_dead(manual):
    assert dead_links(manual) == []


def test_a_missing_file_or_heading_counts_as_dead(tmp_path):
    (tmp_path / "a.md").write_text("# A `b`, c\n[good](#a-b-c) [bad](#a) [gone](b.md) `[code](c.md)`\n")
    assert dead_links(tmp_path.resolve()) == ["a.md: a.md#a", "a.md: b.md#"]


def test_every_page_is_linked_from_another(manual):
    pages = set(manual.rglob("*.md"))
    linked = {file for page in pages for file, _ in links(page) if file != page}
    assert pages - linked == {manual / "README.md"}


def test_every_flag_is_in_the_manual(manual, outrider):
    def described(*command):
        return subprocess.run([outrider, *command, "--help"], check=True, capture_output=True, text=True).stdout

    commands = re.findall(r"(?m)^  (\w+) {2,}\S", described())
    flags = {flag for command in commands for flag in re.findall(r"(?m)^  (?:-\w,)?(--[\w-]+)", described(command))}
    text = "".join(page.read_text(encoding="utf-8") for page in manual.glob("docs/*.md"))
    assert "--ctx" in flags
    assert flags - set(re.findall(r"--[\w-]+", text)) == set()
