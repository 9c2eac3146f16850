"""Drop-in replacements for existing extensions. ``install`` serves them under the originals' names."""

import importlib
import importlib.util
from types import ModuleType

from myop.compat._install import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"myop.compat has no drop-in named {name!r}")
