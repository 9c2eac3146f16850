"""The import hook that serves the drop-ins under their originals' names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


@dataclass(frozen=True)
class Original:
    compiled: str | None  # a top-level module that exists only if the original was built
    modules: dict[str, str | None]  # from its names to those in myop.compat, or to None for a bare package
    vendored: bool = False  # whether projects keep it inside a package of their own


ORIGINALS = {
    "spconv": Original("spconv", {"spconv": "spconv", "cumm": None, "cumm.tensorview": "spconv._tensorview"}),
    "torch_scatter": Original("torch_scatter", {"torch_scatter": "torch_scatter"}),
    "sptr": Original("sptr_cuda", {"sptr": "sptr"}, vendored=True),
    "pointnet2_ops": Original(
        "pointnet2_ops", {"pointnet2_ops": None, "pointnet2_ops.pointnet2_utils": "pointnet2_utils"}
    ),
    "cppcuda_tutorial": Original("cppcuda_tutorial", {"cppcuda_tutorial": "cppcuda_tutorial"}),
    # No torch that myop supports can build this one.
    "depthconv": Original(
        None,
        {
            f"ops.{package}{part}": "depthconv" if part else None
            for package in ("depthconv", "depthavgpooling")
            for part in ("", ".modules", ".functions")
        },
        vendored=True,
    ),
}


class _Alias(Loader):
    def __init__(self, target: str | None) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        if self.target is not None:
            sys.modules[module.__name__] = importlib.import_module(self.target)


def _match(fullname: str, original: Original) -> tuple[str, str] | None:
    """The longest of its modules that is or holds the wanted one, and the rest of the name."""
    for module in sorted(original.modules, key=len, reverse=True):
        before, found, rest = f".{fullname}.".partition(f".{module}.")
        if found and (not before or original.vendored):
            return module, rest.removesuffix(".")
    return None


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.named: set[str] = set()
        self.fills_in = False

    def _is_built(self, module: str | None) -> bool:
        others = [finder for finder in sys.meta_path if finder is not self]
        specs = (finder.find_spec(module, None) for finder in others) if module else ()
        # A folder that merely has the name, such as a checkout, has no origin.
        return any(spec is not None and spec.origin is not None for spec in specs)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith("myop."):
            return None
        for name, original in ORIGINALS.items():
            match = _match(fullname, original)
            if match is None or not (
                name in self.named or (self.fills_in and not self._is_built(original.compiled))
            ):
                continue
            module, rest = match
            served = original.modules[module]
            ours = None if served is None else ".".join(filter(None, ["myop.compat", served, rest]))
            if rest and (ours is None or importlib.util.find_spec(ours) is None):
                raise ModuleNotFoundError(
                    f"myop's drop-in for {name} has no module {fullname}", name=fullname
                )
            return ModuleSpec(fullname, _Alias(ours), origin=ours, is_package=True)
        return None


class _Relay(str):
    """An entry of ``sys.path`` that leads nowhere. A spawned process unpickles its parent's path before it
    imports the main module, and so installs the same drop-ins."""

    def __reduce__(self) -> tuple[Callable[..., str], tuple[object, ...]]:
        return _restore, (sorted(_FINDER.named), _FINDER.fills_in)


_FINDER = _Finder()
_RELAY = _Relay("<myop.compat>")


def _restore(named: Sequence[str], fills_in: bool) -> str:
    _FINDER.named.update(named)
    _FINDER.fills_in |= fills_in
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    return _RELAY


def install(*names: str) -> None:
    """From now on, importing an original by its own name gives myop's drop-in, in worker processes too.

    With no names it serves those whose compiled original is missing. A name replaces an installed one.
    """
    for name in names:
        if name not in ORIGINALS:
            raise ValueError(f"myop has no drop-in for {name!r}. It has these: {', '.join(ORIGINALS)}.")
        for module in ORIGINALS[name].modules.keys() & sys.modules.keys():
            spec = sys.modules[module].__spec__
            if spec is not None and not spec.name.startswith("myop.") and not isinstance(spec.loader, _Alias):
                raise RuntimeError(
                    f"{module} has been imported already. Call myop.compat.install({name!r}) before that."
                )
    _restore(names, not names)
    if _RELAY not in sys.path:
        sys.path.append(_RELAY)


def refuse_the_rest(original: str) -> Callable[[str], object]:
    """A module's ``__getattr__``."""

    def refuse(name: str) -> object:
        raise AttributeError(f"myop's drop-in for {original} has no {name!r}")

    return refuse
