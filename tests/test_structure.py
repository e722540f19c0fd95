import re
import subprocess
import sys
from pathlib import Path

import pytest

from tapjepa.recipe import Recipe
from tests.toys import spawn

ROOT = Path(__file__).parents[1]
STAGES = {"extract", "probe", "fuse"}


@pytest.mark.parametrize("stage", sorted(STAGES))
def test_stages_never_import_each_other(stage):
    source = "".join(path.read_text() for path in (ROOT / stage).glob("*.py"))
    assert set(re.findall(r"(?:from|import) tapjepa\.(\w+)", source)) & STAGES == {stage}


def test_help_imports_nothing_heavy():
    program = (
        "import sys, tapjepa.cli; print({'torch', 'numpy', 'av', 'pydantic'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_an_error_is_one_line_with_no_traceback(tmp_path):
    result = spawn("train-probes", "--work", tmp_path)
    assert result.returncode == 1
    assert result.stderr == f"Error: {tmp_path} is not a work folder. Run `make extract` first.\n"


def test_every_setting_is_documented():
    page = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in Recipe().flat() if f"`{key}" not in page] == []
