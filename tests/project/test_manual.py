"""The manual's examples run, its links lead somewhere, and the messages it quotes exist."""

import ast
import re

import pytest

from tests.helpers.processes import ROOT, python, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = {
    "operators": [],
    "running": [],
    "verifying": [],
    "training": ["torchvision"],
    "exporting": ["torch"],
    "converting": ["torch"],
    "benchmarking": [],
    "building": ["tensorrt_rtx"],
    "deploying": ["tritonclient"],
}


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_pages_examples_run(name, workdir):
    for module in RUNNABLE[name]:
        pytest.importorskip(module)
    page = ROOT / "docs" / f"{name}.md"
    (workdir / "export").symlink_to(ROOT / "export")
    source, commands = blocks(page, "python"), blocks(page, "sh")
    assert source or commands
    python(source)
    run("bash", "-euc", commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_troubleshooting_table_quotes_real_messages():
    texts = [
        node.value
        for path in (ROOT / "python").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    texts += [path.read_text() for path in (ROOT / "plugins").rglob("*.cpp")]
    quoted = re.findall(r"^\| `([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted
    assert [phrase for phrase in quoted if not any(phrase in text for text in texts)] == []
