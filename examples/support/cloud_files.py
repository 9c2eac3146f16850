"""Reads the positions and values of a point cloud from a file."""

import importlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

# KITTI stores x, y, z and reflectance. nuScenes adds the laser's number.
LAYOUTS = {"kitti": 4, "nuscenes": 5}
WIDTHS = range(3, 13)  # that a .bin file may be mistaken for
VALUE_FIELDS = [("red", "green", "blue"), ("intensity",), ("reflectance",), ("scalar_intensity",)]

Fields = dict[str, np.ndarray]


class CloudError(ValueError):
    """The file is not a cloud that can be used. The message says why."""


def _contrast(ranks: np.ndarray, width: int) -> float:
    """How much the columns differ from each other, which is most at the true width and its multiples."""
    return float(ranks[: len(ranks) // width * width].reshape(-1, width, 2).mean(0).var(0).sum())


def _guess_width(floats: np.ndarray) -> int:
    """A size may suit both layouts, so nuScenes is told by its fifth column: whole numbers, and small."""
    lasers = floats[4::5][np.isfinite(floats[4::5])]
    numbered = len(lasers) > 0 and np.all((lasers == lasers.round()) & (lasers >= 0) & (lasers < 256))
    return LAYOUTS["nuscenes" if numbered else "kitti"]


def _check_guess(floats: np.ndarray, width: int) -> None:
    sample = floats[: 1 << 18]
    ranks = np.stack([np.sort(part).searchsorted(part) for part in (sample, np.abs(sample))], 1) / len(sample)
    for other in (other for other in WIDTHS if len(floats) % other == 0):
        by_chance = other / len(sample)
        if _contrast(ranks, other) > 1.2 * _contrast(ranks, width) + by_chance:
            raise CloudError(
                f"the width of its rows is unclear: it may be {other} numbers. Say with --columns."
            )


def _read_bin(path: Path, layout: str | None, columns: int | None) -> Fields:
    if columns is not None and columns < 3:
        raise CloudError(f"--columns must be at least 3, got {columns}")
    content = path.read_bytes()
    floats = np.frombuffer(content, "<f4", len(content) // 4)
    width = columns or (LAYOUTS[layout] if layout else _guess_width(floats))
    advice = "" if columns else ". For another width, use --columns."
    if len(content) % (4 * width):
        raise CloudError(f"its {len(content):,} bytes are not rows of {width} float32 numbers{advice}")
    rows = floats.reshape(-1, width)
    finite = rows[np.isfinite(rows[:, :4]).all(1)]
    if len(finite) == 0:
        return _fields_of(rows)
    typical, far = np.quantile(np.abs(finite[:, :3]), [0.5, 0.9])
    if not (1e-3 < typical < 1e4 and far < 1e12) or (not columns and (finite[:, 3] < 0).mean() > 0.01):
        raise CloudError(
            f"read as rows of {width} float32 numbers, it does not hold metres and reflectance{advice}"
        )
    if not columns and not layout:
        _check_guess(floats, width)
        print(f"Reading {path.name} as rows of {width} float32 numbers. If that is wrong, use --columns.")
    return _fields_of(rows)


def _fields_of(rows: np.ndarray) -> Fields:
    if rows.dtype.names:
        return {name.lower(): rows[name].ravel() for name in rows.dtype.names}
    if rows.ndim != 2 or not 3 <= rows.shape[1] <= 64:
        raise CloudError(
            f"it must hold [N, 3] to [N, 64] numbers with x, y and z first, not {list(rows.shape)}"
        )
    return dict(zip(["x", "y", "z", "intensity"], rows.T, strict=False))


def _read_pcd(path: Path) -> Fields:
    reader = importlib.import_module("pypcd4").PointCloud
    cloud = reader.from_path(path)
    fields = _fields_of(cloud.pc_data)
    _check_count(cloud.pc_data.size, cloud.metadata.points)
    for packed in fields.keys() & {"rgb", "rgba"}:
        fields |= zip(VALUE_FIELDS[0], reader.decode_rgb(fields[packed].copy()).T, strict=True)
    return fields


def _read_las(path: Path) -> Fields:
    with importlib.import_module("laspy").open(path) as file:
        stated, cloud = file.header.point_count, file.read()
    _check_count(len(cloud.points), stated)
    return {name: np.array(cloud[name]) for name in ["x", "y", "z", *cloud.point_format.dimension_names]}


def _check_count(found: int, stated: int) -> None:
    if found != stated:
        raise CloudError(f"it holds {found:,} points where its header says {stated:,}")


READERS: dict[str, Callable[[Path], Fields]] = {
    ".ply": lambda path: _fields_of(importlib.import_module("plyfile").PlyData.read(path)["vertex"].data),
    ".pcd": _read_pcd,
    ".las": _read_las,
    ".npy": lambda path: _fields_of(np.load(path)),
}


def read_cloud(path: Path, layout: str | None, columns: int | None) -> tuple[np.ndarray, np.ndarray]:
    """float64 positions [N, 3] and values [N, C]: its colours, or else its reflectance, or else none."""
    suffix = path.suffix.lower()
    if suffix != ".bin" and suffix not in READERS:
        raise CloudError(f"it is not a file of type .bin, {', '.join(READERS)}")
    if suffix != ".bin" and (layout or columns is not None):
        raise CloudError("--layout and --columns are only for a .bin file")
    try:
        fields = _read_bin(path, layout, columns) if suffix == ".bin" else READERS[suffix](path)
        xyz, *values = (
            np.stack([fields[name] for name in names], 1).astype(np.float64)
            for names in ["xyz", *(names for names in VALUE_FIELDS if fields.keys() >= set(names))]
        )
    except CloudError:
        raise
    except KeyError as error:
        raise CloudError(f"it has no {error}") from error
    except Exception as error:  # each library has errors of its own
        raise CloudError(f"it cannot be read as a {suffix} file: {error}") from error
    # A LAS file has fields for colour and intensity, whether or not they were recorded.
    return xyz, next((found for found in values if found.any()), values[-1] if values else xyz[:, :0])
