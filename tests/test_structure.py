import ast
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tapjepa.core.recipe import Recipe
from tests.toys import printed, spawn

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
    assert (
        result.stderr == f"Error: {tmp_path} is not a work folder. Run `tapjepa extract` first.\n"
    )


def test_every_setting_is_documented():
    page = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in Recipe().flat() if f"`{key}" not in page] == []


def source_files():
    folders = [ROOT / name for name in ("tapjepa", "extract", "probe", "fuse")]
    return sorted({path.resolve() for folder in folders for path in folder.rglob("*.py")})


def test_advice_never_needs_make():
    """People who installed with pip have no Makefile."""
    assert [path.name for path in source_files() if "`make " in path.read_text()] == []


def test_every_public_class_and_function_says_what_it_is():
    def undocumented(node):
        for child in node.body:
            is_definition = isinstance(child, ast.ClassDef | ast.FunctionDef)
            if is_definition and not child.name.startswith("_"):
                if not ast.get_docstring(child) and child.name not in ("forward", "backward"):
                    yield child.name
                if isinstance(child, ast.ClassDef):
                    yield from undocumented(child)

    found = [
        (p.name, name) for p in source_files() for name in undocumented(ast.parse(p.read_text()))
    ]
    assert found == []


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    folders = {path.parent.name for path in source_files()} - {"tapjepa"}
    assert [name for name in folders if f"{name}/" not in page] == []


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert printed("--version") == f"tapjepa {version}\n"
