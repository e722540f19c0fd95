import ast
import io
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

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


@pytest.mark.parametrize(
    "name",
    [
        "torch:_int_mm",
        "torch:ops.onednn.qlinear_prepack",
        "torch:ops.onednn.qlinear_pointwise",
        "torch.utils.data._utils.collate:default_collate_fn_map",
    ],
)
def test_torch_still_has_the_private_names_that_have_no_public_twin(name):
    if "onednn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN, so int8 is refused on its CPU.")
    assert pkgutil.resolve_name(name) is not None


def test_torch_still_tells_where_a_tensor_lies_in_its_file():
    """Without `_checkpoint_offset`, a checkpoint would silently be read whole, and not mapped."""
    weights = torch.arange(4.0)
    torch.save(weights, file := io.BytesIO())
    file.seek(0)
    offset = torch.load(file, map_location="meta").untyped_storage()._checkpoint_offset
    assert file.getvalue()[offset : offset + 16] == weights.numpy().tobytes()


def test_the_fused_optimiser_still_skips_a_step_on_found_inf():
    """Without that attribute, a gradient that is not finite would silently reach the weights."""
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.full((2,), torch.inf)
    optimiser = torch.optim.AdamW([weight], fused=True)
    optimiser.found_inf = torch.ones(())
    optimiser.step()
    assert weight.tolist() == [1, 1]


def test_the_compiler_still_wraps_an_error_as_inner_exception():
    """A lack of memory is found through that attribute, and is then not blamed on the compiler."""
    from torch._dynamo.exc import BackendCompilerFailed

    cause = MemoryError()
    assert BackendCompilerFailed(print, cause, None).inner_exception is cause


def test_building_an_optimiser_imports_all_that_its_step_needs_of_the_compiler():
    """`Team.joined` relies on this, to have the compiler imported before its group exists."""
    program = (
        "import sys, torch; weight = torch.zeros(1); optimiser = torch.optim.AdamW([weight]); "
        "before = set(sys.modules); weight.grad = torch.ones(1); optimiser.step(); "
        "print([name for name in set(sys.modules) - before if name.startswith('torch._dynamo')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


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
