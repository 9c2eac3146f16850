"""Posed photographs, from the transforms.json of Instant-NGP, nerfstudio or NeRF's Blender scenes."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from support.cameras import Lens

Fields = dict[str, Any]

DEFAULT_SCALE = 0.33  # Instant-NGP's, from the file's units to those of its unit cube
BOX_KEYS = {"aabb", "aabb_scale", "scale", "offset"}
FOCAL_KEYS = {"fl_x", "fl_y", "camera_angle_x", "camera_angle_y", "x_fov", "y_fov"}
DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")  # in the order of nerfstudio's distortion_params
SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG")


class ViewsError(Exception):
    """The folder cannot be used as a scene. The message says why."""


@dataclass(frozen=True)
class View:
    name: str
    lens: Lens
    pose: Tensor  # [3, 4], from the camera to a world in which the subject fills [-0.5, 0.5]^3
    pixels: Tensor  # uint8 [height, width, 4], not multiplied by the alpha
    mask: Tensor | None = None  # bool [height, width]: the pixels that count


@dataclass(frozen=True)
class Views:
    views: list[View]
    aabb_scale: int  # the side of the box that holds the background too: a power of two
    missing: list[str]  # the frames that have no image
    has_box: bool = True  # whether the file says where the subject is
    # A point of the file lies at scale * point + shift.
    scale: float = 1
    shift: tuple[float, ...] = (0, 0, 0)

    def moved(self, scale: float, shift: Tensor) -> "Views":
        def move(pose: Tensor) -> Tensor:
            return torch.cat([pose[:, :3], (scale * pose[:, 3].double() + shift).float()[:, None]], 1)

        views = [dataclasses.replace(view, pose=move(view.pose)) for view in self.views]
        total = scale * torch.tensor(self.shift, dtype=torch.float64) + shift
        return dataclasses.replace(self, views=views, scale=scale * self.scale, shift=tuple(total.tolist()))


def _numbers(fields: Fields, key: str, shapes: list[tuple[int, ...]], default: object = None) -> Tensor:
    value = fields.get(key, default)
    try:
        numbers = torch.tensor(value, dtype=torch.float32)
        if numbers.shape in shapes and numbers.isfinite().all():
            return numbers
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    wanted = "a finite number" if shapes == [()] else f"{' x '.join(map(str, shapes[0]))} finite numbers"
    raise ViewsError(f"{key} must be {wanted}, got {json.dumps(value):.100}")


def _number(fields: Fields, key: str, default: float | None = None) -> float:
    return float(_numbers(fields, key, [()], default))


def _positive(fields: Fields, key: str, default: float | None = None, limit: float = math.inf) -> float:
    value = _number(fields, key, default)
    if not 0 < value < limit:
        raise ViewsError(
            f"{key} must be positive{f' and below {limit:.4g}' if limit < math.inf else ''}, got {value:g}"
        )
    return value


def _focal_length(fields: Fields, axis: str, size: float) -> float | None:
    if f"fl_{axis}" in fields:
        return _positive(fields, f"fl_{axis}")
    if f"camera_angle_{axis}" in fields:
        return size / 2 / math.tan(_positive(fields, f"camera_angle_{axis}", limit=math.pi) / 2)
    if f"{axis}_fov" in fields:
        return size / 2 / math.tan(math.radians(_positive(fields, f"{axis}_fov", limit=180)) / 2)
    return None


def _distortion(fields: Fields) -> dict[str, float]:
    for key in ("k5", "k6"):
        if _number(fields, key, 0):
            raise ViewsError(f"{key} is of OpenCV's rational model, which is not supported")
    if "distortion_params" in fields:
        return dict(zip(DISTORTION_KEYS, _numbers(fields, "distortion_params", [(6,)]).tolist(), strict=True))
    return {key: _number(fields, key, 0) for key in DISTORTION_KEYS}


def _with_own(content: Fields, frame: Fields) -> Fields:
    """A frame's own focal length or distortion replaces the file's, in whichever form either is given."""
    replaced = FOCAL_KEYS if FOCAL_KEYS & frame.keys() else set()
    if frame.keys() & DISTORTION_KEYS:
        replaced = replaced | {"distortion_params"}
    return {key: value for key, value in content.items() if key not in replaced} | frame


def _lens(fields: Fields, stored: tuple[int, int], used: tuple[int, int]) -> Lens:
    """The file's numbers are for its own w and h, which the images need not have kept."""
    model = fields.get("camera_model", "OPENCV")
    if fields.get("is_fisheye") or not (model == "OPENCV" or "PINHOLE" in str(model)):
        raise ViewsError("only pinhole cameras with OpenCV's distortion are supported")
    width, height = _positive(fields, "w", stored[0]), _positive(fields, "h", stored[1])
    if abs(math.log(width / height * stored[1] / stored[0])) > 0.05:
        raise ViewsError(f"w and h are {width:g} x {height:g}, but the image is {stored[0]} x {stored[1]}")
    along_x, along_y = _focal_length(fields, "x", width), _focal_length(fields, "y", height)
    fl_x, fl_y = along_x or along_y, along_y or along_x
    if fl_x is None or fl_y is None:
        raise ViewsError("it needs fl_x or camera_angle_x")
    x, y = used[0] / width, used[1] / height
    cx, cy = _number(fields, "cx", width / 2), _number(fields, "cy", height / 2)
    return Lens(used[0], used[1], x * fl_x, y * fl_y, x * cx, y * cy, **_distortion(fields))


def _find_image(folder: Path, name: str) -> Path | None:
    candidates = (folder / (name.replace("\\", "/") + suffix) for suffix in SUFFIXES)
    return next((path for path in candidates if path.is_file()), None)


def _read_mask(folder: Path, name: object, size: tuple[int, int]) -> Tensor:
    path = _find_image(folder, name) if isinstance(name, str) else None
    if path is None:
        raise ViewsError(f"its mask_path, {name}, is missing")
    with Image.open(path) as file:
        return torch.from_numpy(np.array(file.convert("L").resize(size, Image.Resampling.NEAREST))) > 0


def _read_view(folder: Path, path: Path, fields: Fields, downscale: float) -> View:
    with Image.open(path) as file:
        # Pillow would clip 16-bit grey rather than scale it.
        image = (
            Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)) if file.mode.startswith("I") else file
        )
        width, height = (max(round(side / downscale), 1) for side in file.size)
        pixels = np.array(image.convert("RGBA").resize((width, height), Image.Resampling.BOX))
        lens = _lens(fields, file.size, (width, height))
    pose = _numbers(fields, "transform_matrix", [(4, 4), (3, 4)])[:3]
    if not torch.linalg.det(pose[:, :3]).abs() > 1e-12:
        raise ViewsError("transform_matrix has no rotation")
    mask = _read_mask(folder, fields["mask_path"], (width, height)) if fields.get("mask_path") else None
    return View(path.stem, lens, pose, torch.from_numpy(pixels), mask)


def _to_unit_cube(content: Fields) -> tuple[float, Tensor]:
    """The scale and the shift that bring the subject into [-0.5, 0.5]^3."""
    if "aabb" in content:
        low, high = _numbers(content, "aabb", [(2, 3)])
        if not (low < high).all():
            raise ViewsError(f"aabb must be a minimum corner and then a maximum, got {content['aabb']}")
        scale = 1 / float((high - low).max())
        return scale, -scale * (low + high) / 2
    return _positive(content, "scale", DEFAULT_SCALE), _numbers(content, "offset", [(3,), ()], 0.5) - 0.5


def _read_json(path: Path) -> Fields:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ViewsError(f"{path.name} cannot be read: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("frames"), list):
        raise ViewsError(f'{path.name} must hold a list of "frames"')
    return content


def load_views(path: Path, downscale: float = 1) -> Views:
    """From a JSON file, or from a folder with transforms.json or else transforms_train.json."""
    if path.is_dir():
        files = [
            path / name for name in ("transforms.json", "transforms_train.json") if (path / name).exists()
        ]
        if not files:
            raise ViewsError("it holds no transforms.json or transforms_train.json")
        path = files[0]
    content = _read_json(path)
    aabb_scale = 2 ** max(math.ceil(math.log2(_positive(content, "aabb_scale", 1, limit=129))), 0)

    views, missing = [], []
    for number, frame in enumerate(content["frames"]):
        if not isinstance(frame, dict) or not isinstance(name := frame.get("file_path"), str):
            raise ViewsError(f"frame {number} has no file_path")
        try:
            if image := _find_image(path.parent, name):
                views.append(_read_view(path.parent, image, _with_own(content, frame), downscale))
            else:
                missing.append(name)
        except (ViewsError, OSError, ValueError, Image.DecompressionBombError) as error:
            raise ViewsError(f"frame {number} ({name}): {error}") from error
    if len(views) < 3:
        example = f", and lacks {missing[0]}" if missing else ""
        raise ViewsError(f"it needs at least 3 frames with an image, but has {len(views)}{example}")
    return Views(views, aabb_scale, missing, bool(BOX_KEYS & content.keys())).moved(*_to_unit_cube(content))
