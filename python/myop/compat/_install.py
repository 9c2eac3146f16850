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
    compiled: str | None  # a module that exists only if the original was built
    modules: dict[str, str | None]  # from its names to those in myop.compat, or to None for a bare package
    vendored: bool = False  # whether projects keep it inside a package of their own
    partial: bool = False  # whether the rest of its package stays the user's
    stand_ins: tuple[str, ...] = ()  # modules that are served only where the user has none


_BUILT_BY_PCDET = (
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda",
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda",
    "pcdet.ops.bev_pool.bev_pool_ext",
    "pcdet.version",
)
ORIGINALS = {
    "spconv": Original("spconv", {"spconv": "spconv", "cumm": None, "cumm.tensorview": "spconv._tensorview"}),
    "torch_scatter": Original("torch_scatter", {"torch_scatter": "torch_scatter"}),
    "sptr": Original("sptr_cuda", {"sptr": "sptr"}, vendored=True),
    "torch_cluster": Original("torch_cluster", {"torch_cluster": "torch_cluster"}),
    "pointops": Original("pointops", {"pointops": "pointops"}),
    "pointnet2_ops": Original(
        "pointnet2_ops",
        {
            "pointnet2_ops": "pointnet2_ops",
            "pointnet2_ops.pointnet2_modules": "pointnet2_modules",
            "pointnet2_ops.pointnet2_utils": "pointnet2_utils",
        },
    ),
    "pcdet": Original(
        "pcdet.ops.iou3d_nms.iou3d_nms_cuda",
        {
            "pcdet.ops.iou3d_nms.iou3d_nms_utils": "pcdet.iou3d_nms_utils",
            "pcdet.ops.roiaware_pool3d.roiaware_pool3d_utils": "pcdet.roiaware_pool3d_utils",
            "pcdet.ops.roipoint_pool3d.roipoint_pool3d_utils": "pcdet.roipoint_pool3d_utils",
            "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_utils": "pcdet.pointnet2_batch",
            "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_utils": "pcdet.pointnet2_stack",
            "pcdet.ops.pointnet2.pointnet2_stack.voxel_query_utils": "pcdet.voxel_query_utils",
            **dict.fromkeys(_BUILT_BY_PCDET, "pcdet._built"),
        },
        partial=True,
        stand_ins=_BUILT_BY_PCDET,
    ),
    "dcn_v2": Original("_ext", {"dcn_v2": "dcn_v2", "DCNv2": None}, vendored=True, stand_ins=("DCNv2",)),
    "MultiScaleDeformableAttention": Original(
        "MultiScaleDeformableAttention", {"MultiScaleDeformableAttention": "MultiScaleDeformableAttention"}
    ),
    "tinycudann": Original("tinycudann", {"tinycudann": "tinycudann"}),
    # It can also compile itself on first use, so one that is installed counts as built.
    "nerfacc": Original("nerfacc", {"nerfacc": "nerfacc"}),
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

    def _find_elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)

    def _is_built(self, module: str | None) -> bool:
        """It imports nothing, since the module's package may be half imported."""
        spec, path = None, None
        for part in module.split(".") if module else ():
            spec = self._find_elsewhere(part, path)
            if spec is None:
                return False
            path = list(spec.submodule_search_locations or ())
        # A folder that merely has the name, such as a checkout, has no origin.
        return spec is not None and spec.origin is not None

    def _serves(self, name: str) -> bool:
        return name in self.named or (self.fills_in and not self._is_built(ORIGINALS[name].compiled))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith("myop."):
            return None
        for name, original in ORIGINALS.items():
            leads_to_ours = original.partial and any(m.startswith(f"{fullname}.") for m in original.modules)
            if leads_to_ours and self._serves(name) and self._find_elsewhere(fullname, path) is None:
                return ModuleSpec(fullname, _Alias(None), is_package=True)
            match = _match(fullname, original)
            if match is None or not self._serves(name):
                continue
            module, rest = match
            if module in original.stand_ins and self._find_elsewhere(fullname, path) is not None:
                continue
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
    names = tuple("pcdet" if name == "pcdet.ops" else name for name in names)
    for name in names:
        if name not in ORIGINALS:
            raise ValueError(f"myop has no drop-in for {name!r}. It has these: {', '.join(ORIGINALS)}.")
        for module in (ORIGINALS[name].modules.keys() & sys.modules.keys()).difference(
            ORIGINALS[name].stand_ins
        ):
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
