"""The generated pages of the manual are current, and leave nothing out."""

import importlib
import shutil

import pytest
import typer

from tests.helpers.processes import ROOT
from tools.reference import commands, interface


@pytest.mark.parametrize("generator", [commands, interface])
def test_a_page_is_current_and_describes_everything(generator):
    page = generator.page()
    assert page.undescribed == []
    assert (ROOT / "docs" / page.name).read_text() == page.text, "run `make reference`"


@pytest.mark.parametrize("module", ["opgraft", "opgraft.graph", "opgraft.torch"])
def test_every_public_name_is_there(module):
    pytest.importorskip("torch")
    text = (ROOT / "docs/reference.md").read_text()
    names = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    assert [n for n in names if f"### {n}\n" not in text and f"| `{n}` |" not in text] == []


def test_an_argument_without_a_description_is_noticed(tmp_path):
    shutil.copytree(ROOT / "python", tmp_path / "python")
    source = tmp_path / "python/opgraft/api/export.py"
    source.write_text(source.read_text().replace("store_images: bool", "unexplained: bool"))
    assert interface.page(tmp_path / "python").undescribed == ["opgraft.export(unexplained)"]


def test_an_option_without_help_is_noticed():
    program = typer.Typer(add_completion=False)

    @program.callback()
    def main():
        pass

    @program.command()
    def paint(thickly: bool = False):
        """Paint."""

    assert commands.page(program).undescribed == ["paint --thickly, --no-thickly"]
