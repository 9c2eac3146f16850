"""HashGrid and OccupancyGrid."""

import io
import math
import warnings

import numpy as np
import pytest
import torch

import myop
from helpers import assert_close, deterministic, load_case, reloaded_script
from myop.nn import HashGrid, OccupancyGrid

BOX = (-1.0, -2, 0.1, 1, 2, 1.1)


def small_grid(**options):
    grid = HashGrid(4, 2, 8, 3, 1.7, **options)
    torch.nn.init.normal_(grid.table)
    return grid


def test_hash_grid_maps_its_box_to_the_unit_cube(device):
    grid = small_grid(aabb=BOX, device=device)
    unit = torch.rand(5, 7, 3, device=device)
    encoded = grid(grid.aabb[:3] + unit * (grid.aabb[3:] - grid.aabb[:3]))
    assert encoded.shape == (5, 7, grid.out_features)
    assert_close(encoded.flatten(0, 1), myop.hash_encode(grid.table, unit.flatten(0, 1), 4, 8, 3, 1.7))
    assert grid(unit[:0]).shape == (0, 7, 8)


def test_hash_grid_loads_tiny_cuda_nn(device, data_folder):
    case = load_case(data_folder, "hash_encode", device)
    names = ("levels", "log2_table_size", "base_resolution", "per_level_scale")
    model = torch.nn.Sequential(HashGrid(**{name: case[name].item() for name in names}, device=device))
    state = {"0.params": case["table"].flatten()}
    model.load_state_dict(state)
    assert list(state) == ["0.params"]
    assert_close(model(case["points"]), case["out"])
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.table"):
        model.load_state_dict({"0.params": case["table"].flatten()[2:]})


@pytest.mark.parametrize("box", [(-1, 0, 1, 4), (0, 0, 0, 0, 1, 2, 3, 4)])
def test_the_box_gives_a_hash_grid_its_dimensions(device, box):
    grid = small_grid(aabb=box, interpolation="smoothstep", device=device)
    unit = torch.rand(9, grid.dims, device=device)
    expected = myop.hash_encode(grid.table, unit, 4, 8, 3, 1.7, "smoothstep")
    assert_close(grid(torch.lerp(*grid.aabb.chunk(2), unit)), expected)


def test_the_layers_show_their_settings():
    grid, cells = small_grid(), OccupancyGrid(BOX, np.array([2, 3, 4]), cascades=5)
    assert (grid.levels, grid.features_per_level, grid.log2_table_size) == (4, 2, 8)
    assert (grid.base_resolution, grid.per_level_scale, grid.interpolation, grid.dims) == (
        3,
        1.7,
        "linear",
        3,
    )
    assert (cells.resolution, cells.cascades) == ((2, 3, 4), 5)


@pytest.mark.parametrize("assign", [False, True])
def test_a_hash_grid_from_meta_keeps_its_box_under_a_state_without_one(device, assign):
    grid = small_grid(aabb=BOX, device="meta")
    if not assign:
        with deterministic():  # which fills new memory with NaN
            grid.to_empty(device=device)
    grid.load_state_dict({"params": torch.ones(grid.table.numel(), device=device)}, assign=assign)
    assert grid.aabb.tolist() == pytest.approx(BOX)
    assert grid(torch.rand(2, 3, device=device)).flatten().tolist() == pytest.approx([1] * 16)


def test_the_state_of_another_hash_grid_of_as_many_rows_is_refused():
    saved, other = (torch.nn.Sequential(HashGrid(3, 2, 6, 8, scale)) for scale in (1.5, 2))
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    before = other[0].table.clone()
    with pytest.raises(RuntimeError, match=r"0\.table is of another .* per_level_scale is 1\.5 in the state"):
        other.load_state_dict(state)
    assert torch.equal(other[0].table, before)
    other.load_state_dict(dict(state))  # as a released one, which names no settings
    assert torch.equal(other[0].table, saved[0].table)


def test_levels_that_an_old_tiny_cuda_nn_left_unhashed_are_named():
    grid = HashGrid(log2_table_size=17)
    with pytest.warns(UserWarning, match=r"before 2\.0 did not hash levels \[12, 13\]"):
        grid.load_state_dict({"params": grid.table.flatten()})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        grid.load_state_dict(grid.state_dict())
        small_grid().load_state_dict({"params": small_grid().table.flatten()})


def test_cells_have_their_own_centres_whatever_the_default_type(device):
    centres = []
    torch.set_default_dtype(torch.bfloat16)
    try:
        grid = OccupancyGrid(BOX, (512, 1, 1), device=device)
        grid.exclude(lambda points, radii: centres.append(points) or radii < 0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(centres[0].unique(dim=0)) == 512


def test_half_leaves_the_geometry_alone(device):
    model = torch.nn.ModuleList([small_grid(aabb=BOX), OccupancyGrid(BOX, 4)]).to(device, torch.float16)
    types = {name: (t.dtype, t.device.type) for name, t in model.state_dict().items()}
    expected = {"0.table": torch.float16, "1.occupancy": torch.bool}
    assert list(types) == ["0.table", "0.aabb", "1.aabb", "1.density", "1.occupancy"]
    assert types == {name: (expected.get(name, torch.float32), device.type) for name in types}
    assert model[0](torch.rand(3, 3, device=device)).dtype == torch.float16


def test_layers_made_on_meta_can_be_filled_later(device):
    with torch.device("meta"):
        layers = [small_grid(aabb=BOX), OccupancyGrid(BOX, 4)]
    for layer in layers:
        layer.to_empty(device=device).reset_parameters()
        assert layer.aabb.tolist() == pytest.approx(BOX)
    assert 0 < layers[0].table.abs().max() <= 1e-4
    assert layers[1].occupancy.all()
    assert layers[1].density.eq(0).all()


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoding = small_grid(aabb=BOX)
        self.grid = OccupancyGrid(BOX, 8)

    def forward(self, origins, directions):
        t_starts, t_ends, ray_ids, offsets = self.grid(origins, directions, 0.05)
        feats = self.encoding(origins[ray_ids] + (t_starts + t_ends)[:, None] / 2 * directions[ray_ids])
        color, _, _, weights = myop.volume_render(feats[:, 0].exp(), feats[:, 1:4], t_starts, t_ends, offsets)
        return color + myop.distortion_loss(weights, t_starts, t_ends, offsets)[:, None]


def _reloaded_script(field, rays):
    return reloaded_script(field)


def _exported(field, rays):
    count = torch.export.Dim("count")
    return torch.export.export(field, tuple(rays), dynamic_shapes=[{0: count}] * 2).module()


def _compiled(field, rays):
    torch.compiler.reset()
    return torch.compile(field, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("convert", [_reloaded_script, _exported, _compiled])
def test_a_whole_renderer_is_one_graph(device, convert):
    field = Field().to(device)
    converted = convert(field, [torch.randn(9, 3, device=device) for _ in range(2)])
    for count in (9, 20):
        rays = [torch.rand(count, 3, device=device, requires_grad=True) for _ in range(2)]
        with torch.compiler.set_stance("default" if count == 9 else "fail_on_recompile"):
            found = [(out, *torch.autograd.grad(out.sum(), rays)) for out in (converted(*rays), field(*rays))]
        assert found[1][1].abs().max() > 0
        for ours, theirs in zip(*found, strict=True):
            assert_close(ours, theirs)


def ball(centre, radius):
    return lambda points: 10.0 * ((points - points.new_tensor(centre)).norm(dim=1) < radius)


@pytest.mark.parametrize(("centre", "cascade"), [((0.4, -1, 0.6), 0), ((-1.5, 3, 0.6), 1)])
def test_rays_find_what_an_update_has_seen(device, centre, cascade):
    grid = OccupancyGrid(BOX, (32, 48, 16), cascades=2, device=device)
    grid.update(ball(centre, 0.4), threshold=1, chunk=5000)
    assert grid.occupancy[cascade].any()
    directions = torch.nn.functional.normalize(torch.randn(50, 3, device=device), dim=1)
    _, t_ends, _, offsets = grid(directions.new_tensor(centre).expand(50, 3), directions, 0.01)
    assert t_ends.max() < 0.4 + 0.26
    assert offsets.diff().min() > 14


def test_an_estimate_fades(device):
    grid = OccupancyGrid(BOX, 8, device=device)
    grid.update(lambda points: 10.0 * (points[:, 0] < 0), 1)
    for expected in (1, 1, 1, 0):
        grid.update(lambda points: 10.0 * (points[:, :1] > 0), 1, decay=0.5)
        assert grid.occupancy[0, :4].eq(expected).all()
        assert grid.occupancy[0, 4:].all()


@pytest.mark.parametrize("density", [0.013, math.inf, 0, math.nan, -1])
def test_a_field_that_is_alike_everywhere_keeps_its_samples(device, density):
    grid = OccupancyGrid(BOX, 7, device=device)
    grid.update(lambda points: points.new_full([len(points)], density), threshold=5)
    assert grid.occupancy.all()
    assert grid.density.isfinite().all()


def test_a_fraction_favours_the_occupied_cells(device):
    grid = OccupancyGrid(BOX, 32, device=device)
    grid.update(ball((0, 0, 0.6), 0.4), 1)
    occupied = int(grid.occupancy.sum())
    seen = []
    grid.update(lambda points: seen.append(len(points)) or points[:, 0] * 0, 1, fraction=0.1)
    assert sum(seen) == pytest.approx(0.1 * (32**3 - occupied) + occupied, rel=0.05)


def test_a_cell_stays_occupied_until_it_is_looked_at(device):
    grid = OccupancyGrid(BOX, 32, device=device)
    seen = []
    grid.update(
        lambda points: seen.append(len(points)) or 1.0 * (points == points[0]).all(1), 1, fraction=0.1
    )
    assert 0 < sum(seen) - 1 == (~grid.occupancy).sum() < 32**3 / 4


def test_excluded_cells_stay_empty_and_are_saved(device):
    grid = OccupancyGrid((0, 0, 0, 3, 4, 12), (1, 1, 1), cascades=3, device=device)
    grid.exclude(lambda centres, radii: radii == 13)
    assert grid.occupancy.flatten().tolist() == [True, False, True]
    loaded = OccupancyGrid(BOX, 1, cascades=3, device=device)
    loaded.load_state_dict(grid.state_dict())
    loaded.update(lambda points: torch.ones_like(points[:, 0]), 0)
    assert loaded.occupancy.flatten().tolist() == [True, False, True]
    assert loaded.aabb.tolist() == [0, 0, 0, 3, 4, 12]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: HashGrid(levels=0), "levels must be from 1"),
        (lambda: HashGrid(features_per_level=0), "features_per_level must be positive"),
        (lambda: HashGrid(levels=40), "must keep each resolution"),
        (lambda: small_grid(aabb=(0, 0, 0, 1, 0, 1)), "aabb must be two to four finite minima"),
        (lambda: small_grid()(torch.rand(3, 2)), r"points must be \[\.\.\., 3\], got \[3, 2\]"),
        (lambda: HashGrid(interpolation="cubic"), "interpolation must be"),
        (lambda: OccupancyGrid((0, 0, 1, 1)), "aabb must be"),
        (lambda: OccupancyGrid(BOX, (4, 4)), "resolution must be"),
        (lambda: OccupancyGrid(BOX, 4, cascades=0), "cascades must be"),
        (lambda: OccupancyGrid(BOX, 4).update(lambda points: points, 1), "one value for each of 64 points"),
        (lambda: OccupancyGrid(BOX, 4).update(ball((0, 0, 0), 1), 1, fraction=0), "fraction in"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
