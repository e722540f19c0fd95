"""Importing the probe that `probe.module` names, without running code that came with a model."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from tapjepa.core.errors import TapJepaError

_NAME = re.compile(r"((?:[A-Za-z]\w*\.)*[A-Za-z]\w*):([A-Za-z]\w*)")


def import_probe_class(name: str, untrusted: Sequence[Path]) -> type[nn.Module]:
    """The `nn.Module` subclass of a name like `package.module:Class`.

    Nothing is imported from the untrusted folders, which hold the run or the model that names the
    class.
    """
    if not (match := _NAME.fullmatch(name)):
        raise TapJepaError(f"probe.module must be like package.module:Class, not {name!r}.")
    module_name, class_name = match.groups()
    parts = module_name.split(".")
    if parts[0] in sys.stdlib_module_names:
        raise TapJepaError(f"probe.module is {name}, and Python's own library has no probe.")
    # Finding a module imports its package, so each level is looked at before the next.
    for depth in range(1, len(parts) + 1):
        _require_trusted(".".join(parts[:depth]), untrusted)
    found = getattr(importlib.import_module(module_name), class_name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise TapJepaError(f"probe.module is {name}, which is not a subclass of torch.nn.Module.")
    return found


def _require_trusted(module_name: str, untrusted: Sequence[Path]) -> None:
    try:
        spec = importlib.util.find_spec(module_name)
    except ModuleNotFoundError:
        spec = None
    if spec is None:
        raise TapJepaError(
            f"probe.module needs {module_name}, which cannot be imported. Install it, or put its "
            "folder on PYTHONPATH."
        )
    places = [*(spec.submodule_search_locations or ()), *filter(None, [spec.origin])]
    # A link may lead into such a folder, or out of it.
    paths = [form for place in map(Path, places) for form in (place.absolute(), place.resolve())]
    for folder in untrusted:
        forms = (folder.absolute(), folder.resolve())
        if any(path.is_relative_to(form) for path in paths for form in forms):
            raise TapJepaError(
                f"probe.module would run {places[0]}, which is inside {folder}. Code that comes "
                "with a run or a model is never run. If you trust it, move it out of that folder."
            )
