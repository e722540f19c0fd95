import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tapjepa.core.recipe import Recipe
from tests.toys import spawn

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = pkgutil.walk_packages([str(ROOT / "tapjepa")], "tapjepa.")
    assert listed == ["tapjepa", *sorted(module.name for module in found if module.ispkg)]


def test_help_imports_nothing_heavy():
    heavy = {"torch", "numpy", "av", "pydantic"}
    program = f"import sys, tapjepa.commands.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_an_error_is_one_line_with_no_traceback(tmp_path):
    result = spawn("train-probes", "--work", tmp_path)
    assert result.returncode == 1
    assert result.stderr == f"Error: {tmp_path} is not a work folder. Run `make extract` first.\n"


def test_every_setting_is_documented():
    page = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in Recipe().flat() if f"`{key}" not in page] == []
