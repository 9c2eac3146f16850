"""Street scenes made of boxes, and the sweeps that a spinning LiDAR takes of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import myop

REACH = 51.2  # of a scene on each side of the sensor, in metres
COLUMNS = 1100  # firings in a turn
BEAMS = 64
MIN_HITS = 5  # a car with fewer need not be found


@dataclass(frozen=True)
class Part:
    """A box within an object, in shares of the object's sizes."""

    length: float = 1
    width: float = 1
    bottom: float = 0
    top: float = 1
    forward: float = 0
    misses: float = 0.03  # the share of rays that pass through it or are lost
    roughness: float = 0.02  # in metres


@dataclass(frozen=True)
class Kind:
    count: int
    min_size: tuple[float, float, float]
    max_size: tuple[float, float, float]
    across: tuple[float, float]  # from the middle of the street, in its half widths
    turned: float  # the share that does not lie along the street
    parts: tuple[Part, ...] = (Part(),)


CAR_PARTS = (
    Part(0.9, 0.97, 0.16, 0.6, misses=0.1),
    Part(0.98, 0.75, 0.2, 0.52, misses=0.1, roughness=0.04),
    Part(0.62, 0.86, 0.6, 0.85, forward=-0.1, misses=0.6, roughness=0.08),
    Part(0.42, 0.74, 0.85, 0.97, forward=-0.1, misses=0.2),
    Part(0.14, 0.95, 0, 0.2, forward=0.3, misses=0.4),
    Part(0.14, 0.95, 0, 0.2, forward=-0.3, misses=0.4),
)
FOLIAGE = Part(misses=0.4, roughness=0.25)
TREE_PARTS = (Part(0.08, 0.08, 0, 0.5), Part(bottom=0.4, misses=0.6, roughness=0.5))
TRUCK_PARTS = (Part(0.75, bottom=0.2, forward=-0.125), Part(0.22, 0.9, 0.1, 0.75, forward=0.39))
CARS = Kind(48, (3.7, 1.65, 1.4), (5.0, 2.05, 2.0), (0, 1.5), 0.2, CAR_PARTS)
KINDS = [
    CARS,
    Kind(2, (6, 2.3, 2.6), (12, 2.9, 3.8), (0, 1), 0.1, TRUCK_PARTS),
    Kind(8, (6, 5, 3), (30, 14, 12), (1.6, 3.5), 0.1),  # buildings
    Kind(6, (2, 0.2, 0.7), (18, 0.7, 2.4), (0.7, 2.5), 0.25),  # walls and barriers
    Kind(10, (1, 0.8, 0.5), (7, 3, 2.4), (1, 3), 0.5, (FOLIAGE,)),
    Kind(10, (2.5, 2.5, 3.5), (6, 6, 9), (1, 3), 1, TREE_PARTS),
    Kind(25, (0.15, 0.15, 0.6), (0.7, 0.7, 2.2), (0.5, 2), 1, (Part(roughness=0.08),)),  # posts and people
    Kind(8, (0.5, 0.4, 0.5), (2.6, 1.5, 2.4), (0.8, 2.5), 0.5),  # bins and booths
    Kind(4, (4, 1, 0.1), (20, 3, 0.4), (1, 1.6), 0.1),  # pavements
]


@dataclass(frozen=True)
class Scenes:
    points: Tensor  # [N, 3], a ragged batch
    offsets: Tensor
    cars: Tensor  # [B, M, 7]. A row of zeros is padding.
    hits: Tensor  # [B, M], the points in each car


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _unit(angles: Tensor) -> Tensor:
    """Positions and directions on the ground are complex numbers."""
    return torch.polar(torch.ones_like(angles), angles)


class Simulator:
    """Its tensors lie on torch's default device, which must be the same at every call."""

    def __init__(self) -> None:
        kinds = [kind for kind in KINDS for _ in range(kind.count)]
        table = torch.tensor([[*kind.min_size, *kind.max_size, *kind.across, kind.turned] for kind in kinds])
        self.min_size, self.max_size, self.across, self.turned = table.split([3, 3, 2, 1], 1)
        self.owners = torch.tensor([i for i, kind in enumerate(kinds) for _ in kind.parts])
        self.parts = torch.tensor([list(vars(part).values()) for kind in kinds for part in kind.parts])
        self.directions = _unit(torch.arange(COLUMNS) * (2 * math.pi / COLUMNS))
        self.unit_cube = torch.tensor([-0.5] * 3 + [0.5] * 3)
        self.own_car = torch.tensor([0, 0, 0, 6, 2.6, 1, 0])
        # Degrees of elevation. The beams that the smaller sensor lacks point at the sky.
        small = torch.cat([torch.linspace(-30.7, 10.7, 32), torch.full((BEAMS - 32,), 89.0)])
        self.sensors = torch.stack([small, torch.linspace(-24.8, 2, BEAMS)])

    def _objects(self, batch: int) -> Tensor:
        """Boxes [B, M, 7] at z = 0, of which those that would overlap another have no size."""
        count = len(self.turned)
        sizes = self.min_size.lerp(self.max_size, torch.rand(batch, count, 3))
        sides = torch.randint(2, (batch, count)) * 2 - 1
        across = self.across[:, 0].lerp(self.across[:, 1], torch.rand(batch, count)) * sides
        y = _uniform(5, 18, batch, 1) * across + _uniform(-3, 3, batch, 1)
        headings = 0.05 * torch.randn(batch, count) + math.pi * torch.randint(2, (batch, count))
        headings += _uniform(0, math.pi, batch, count) * (torch.rand(batch, count) < self.turned[:, 0])
        places = torch.stack([_uniform(-REACH + 3, REACH - 3, batch, count), y, 0 * y], 2)
        boxes = torch.cat([places, sizes, headings[..., None]], 2)

        spaced = boxes.clone()
        spaced[..., 3:5] += 0.4
        spaced = torch.cat([spaced, self.own_car.expand(batch, 1, 7)], 1)
        priority = torch.cat([torch.rand(batch, count), torch.ones(batch, 1)], 1).flatten()
        scenes = torch.arange(batch).repeat_interleave(count + 1)
        kept = myop.nms_bev(spaced.flatten(0, 1), priority, 0.0, scenes)
        stays = torch.zeros_like(priority).index_fill_(0, kept, 1).view(batch, -1)[:, :count]
        # Some streets are quiet.
        stays *= torch.rand(batch, count) < _uniform(0.4, 1.4, batch, 1)
        boxes[..., 3:6] *= stays[..., None]

        yaw = _uniform(0, 2 * math.pi, batch, 1)
        boxes[..., :2] = torch.view_as_real(torch.complex(boxes[..., 0], boxes[..., 1]) * _unit(yaw))
        boxes[..., 6] += yaw
        return boxes

    def _ranges(self, objects: Tensor, slopes: Tensor, height: Tensor) -> Tensor:
        """How far along the ground each ray gets, as [B, COLUMNS, BEAMS]."""
        batch = len(objects)
        owners = objects[:, self.owners]
        length, width, bottom, top, forward, misses, roughness = self.parts.T
        jitter = _uniform(0.93, 1.04, 3, *owners.shape[:2])
        turn = _unit(-owners[..., 6])
        sensor = -torch.complex(owners[..., 0], owners[..., 1]) * turn - forward * owners[..., 3]
        footprint = torch.stack([length * jitter[0], width * jitter[1]], 2) * owners[..., 3:5]

        # The beams of a column share their way across a footprint, which is scaled to the unit square.
        scene, part = (owners[..., 3] > 0).nonzero().unbind(1)
        origins, directions = (
            torch.nn.functional.pad(torch.view_as_real(rays) / footprint[scene, part, None], [0, 1])
            .expand(-1, COLUMNS, 3)
            .flatten(0, 1)
            for rays in (sensor[scene, part, None], turn[scene, part, None] * self.directions)
        )
        near, far = myop.ray_aabb(origins, directions, self.unit_cube)
        crossing = (near > 0).nonzero()[:, 0]
        scene, part, column = scene[crossing // COLUMNS], part[crossing // COLUMNS], crossing % COLUMNS

        low, high = (
            ((share * owners[..., 5] * jitter[2] - height)[scene, part, None]) / slopes[scene]
            for share in (bottom, top)
        )
        enters = low.minimum(high).maximum(near[crossing, None])
        hit = enters < low.maximum(high).minimum(far[crossing, None])
        # Paint and glass differ from one object to the next.
        lost = (misses ** _uniform(0.5, 1.5, *objects.shape[:2])[:, self.owners])[scene, part, None]
        hit &= torch.rand_like(enters) > lost
        enters += roughness[part, None] * torch.randn_like(enters)

        ground = (-height / slopes).where(slopes < 0, math.inf)[:, None] + 0.02 * torch.randn(
            batch, COLUMNS, BEAMS
        )
        rays = (scene * COLUMNS + column)[:, None].expand_as(enters)
        return (
            ground.flatten(0, 1).scatter_reduce_(0, rays, enters.where(hit, math.inf), "amin").view_as(ground)
        )

    def __call__(self, batch: int) -> Scenes:
        objects, height = self._objects(batch), _uniform(1.55, 2.05, batch, 1)
        degrees = self.sensors[torch.randint(2, (batch,))] + _uniform(-0.7, 0.7, batch, 1)
        slopes = degrees.deg2rad().tan()
        ranges = self._ranges(objects, slopes, height)
        xy = torch.view_as_real(ranges * self.directions[:, None]).flatten(1, 2)
        points = torch.cat([xy, (ranges * slopes[:, None]).view(batch, -1, 1)], 2)

        cars = objects[:, : CARS.count].clone()
        cars[..., 2] = cars[..., 5] / 2 - height
        cars *= cars[..., 3:4] > 0
        # The ground slopes and rolls, with all that stands on it.
        tilt, waves = 0.015 * torch.randn(batch, 2, 1), 0.06 * torch.randn(batch, 2, 1)
        for places in (points, cars):
            places[..., 2:3] += places[..., :2] @ tilt + 0.2 * (places[..., :2] @ waves).sin()

        seen = (
            (points[..., :2].abs() < REACH).all(2)
            & (points[..., 2].abs() < 9)
            & (torch.rand(points.shape[:2]) > 0.03)
        )
        owner = myop.first_box(points, cars, 0.05).where(seen, -1)
        hits = owner.new_zeros(batch, CARS.count + 1).scatter_add_(1, owner + 1, torch.ones_like(owner))[
            :, 1:
        ]
        return Scenes(points[seen], torch.nn.functional.pad(seen.sum(1).cumsum(0), [1, 0]), cars, hits)
