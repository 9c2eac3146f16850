"""What trilinear and trilinear_grid promise beyond the common rules."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import myop
from helpers import (
    FLOATS,
    assert_close,
    assert_matches_float64,
    derivatives,
    deterministic,
    dtype_name,
    load_case,
)
from myop import reference
from myop.compat import cppcuda_tutorial
from operators import points as random_points

pytestmark = pytest.mark.kernel

# On both sides of each pack width, vector length and change of kernel.
CHANNELS = [1, 2, 3, 4, 5, 6, 12, 16, 17, 24, 32, 33, 64, 127, 129, 255, 257, 520, 2051]
for_modes = pytest.mark.parametrize(
    ("padding", "align_corners"), [("zeros", True), ("zeros", False), ("border", True), ("border", False)]
)


def grid_sample(grid, points, padding="zeros", align_corners=True):
    volume, zyx = grid.permute(3, 0, 1, 2)[None], points.flip(-1)[None, None, None]
    return functional.grid_sample(volume, zyx, padding_mode=padding, align_corners=align_corners)[
        0, :, 0, 0
    ].T


def rays(count):
    """Points that wander through and around the grid in small steps, so that neighbours share vertices.

    They are odd multiples of 2^-10, which puts none on a face of the small grids used here.
    """
    walk = torch.cumsum(0.05 * torch.randn(count, 3), 0) + torch.randn(3)
    return (1.3 * torch.sin(walk) * 512).floor().add(0.5) / 512


def tensor(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device)


def test_conformance(device, data_folder):
    case = load_case(data_folder, "trilinear", device)
    feats = case["feats"].requires_grad_()
    out = myop.trilinear(feats, case["points"])
    assert_close(out, case["out"])
    assert_close(torch.autograd.grad(out, feats, case["grad_out"])[0], case["grad_feats"])
    assert_close(
        cppcuda_tutorial.trilinear_interpolation_bw(case["grad_out"], feats, case["points"]),
        case["grad_feats"],
    )


def test_tutorial_interface(device):
    feats, points = torch.randn(9, 8, 5, device=device, requires_grad=True), rays(9).to(device)
    grad = torch.randn(9, 5, device=device)
    expected = reference.trilinear(feats, points)
    assert_close(cppcuda_tutorial.trilinear_interpolation(feats, points), expected)
    assert_close(cppcuda_tutorial.trilinear_interpolation_fw(feats, points), expected)
    backward = cppcuda_tutorial.trilinear_interpolation_bw
    assert_close(backward(grad, feats, points), torch.autograd.grad(expected, feats, grad)[0])
    with pytest.raises(RuntimeError, match=r"grad must be \[9, 5\] like the result, got \[9, 4\]"):
        backward(grad[:, :4], feats, points)


def test_last_corner_seen_from_the_centre(device):
    feats = tensor([0, 0, 0, 0, 0, 0, 0, 1], device).view(1, 8, 1)
    point = torch.zeros(1, 3, device=device, requires_grad=True)
    out = myop.trilinear(feats, point)
    (first,) = torch.autograd.grad(out, point, create_graph=True)
    (second,) = torch.autograd.grad(first[0, 0], point)
    assert (out.item(), first.tolist(), second.tolist()) == (0.125, [[0.125] * 3], [[0, 0.125, 0.125]])


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize("channels", [0, *CHANNELS])
def test_every_kernel_variant(device, dtype, channels):
    points = rays(300 if channels < 100 else 45).to(device)
    order = 1 if dtype.itemsize == 2 else 2
    feats = torch.randn(len(points), 8, channels).to(device, dtype)
    assert_matches_float64(myop.trilinear, reference.trilinear, [feats, points], order)
    grid = torch.randn(5, 4, 6, channels).to(device, dtype)
    assert_matches_float64(myop.trilinear_grid, reference.trilinear_grid, [grid, points], order)


@given(
    shape=st.tuples(*[st.integers(1, 9)] * 3, st.integers(1, 40)),
    count=st.integers(1, 700),
    padding=st.sampled_from(["zeros", "border"]),
    align_corners=st.booleans(),
    dtype=st.sampled_from(FLOATS),
)
def test_grid_equals_grid_sample(device, shape, count, padding, align_corners, dtype):
    options = {"padding": padding, "align_corners": align_corners}
    inputs = [torch.randn(shape).to(device, dtype), rays(count).to(device)]
    ours, theirs = (
        functools.partial(myop.trilinear_grid, **options),
        functools.partial(grid_sample, **options),
    )
    assert_matches_float64(ours, theirs, inputs, order=1)


@for_modes
def test_on_vertices_and_edges_everything_equals_grid_sample(device, padding, align_corners):
    steps = torch.arange(-16, 17, dtype=torch.float64) / 8
    inputs = [torch.randn(5, 4, 1, 2, dtype=torch.float64), torch.cartesian_prod(steps, steps, steps[::4])]
    expected = derivatives(lambda *args: grid_sample(*args, padding, align_corners), inputs, 1)

    def decomposition(grid, points, *options):
        return torch.vmap(lambda at: myop.trilinear_grid(grid, at, *options))(points[None])[0]

    for function in (myop.trilinear_grid, reference.trilinear_grid, decomposition):
        call = functools.partial(lambda f, *args: f(*args, padding, align_corners), function)
        for ours, theirs in zip(derivatives(call, [t.to(device) for t in inputs], 1), expected, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_a_voxel_centre_falls_in_the_same_cell_everywhere(device, dtype):
    """The gradient jumps there, and an identity warp puts every point on one."""
    for size in range(2, 40):
        centres = (2 * torch.arange(size, dtype=dtype) + 1) / size - 1
        inputs = [torch.randn(size, 2, 2, 1, dtype=dtype), functional.pad(centres[:, None], (0, 2))]
        expected = derivatives(lambda *args: grid_sample(*args, "zeros", False), inputs, 1)
        ours = derivatives(
            lambda *args: myop.trilinear_grid(*args, "zeros", False), [t.to(device) for t in inputs], 1
        )
        assert_close(ours[-1], expected[-1])


@for_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_far_points(device, padding, align_corners, dtype):
    grid = torch.ones(4, 4, 4, 1, device=device, requires_grad=True)
    far = [1e20, -1e20, math.inf, -math.inf, torch.finfo(dtype).max]
    points = tensor([[x, 0, 0] for x in far], device, dtype).requires_grad_()
    out = myop.trilinear_grid(grid, points, padding, align_corners)
    to_grid, to_points = torch.autograd.grad(out.sum(), (grid, points))
    expected = 1 if padding == "border" else 0
    assert out.flatten().tolist() == [expected] * len(far)
    assert to_grid.sum() == expected * len(far)
    assert not to_points.any()


def test_an_infinite_point_on_an_axis_of_one_cell(device):
    grid, point = torch.ones(1, 2, 2, 1, device=device), tensor([[math.inf, 0, 0]], device)
    assert [myop.trilinear_grid(grid, point, padding).item() for padding in ("zeros", "border")] == [0, 1]


def test_a_far_point_reads_nothing(device):
    grid = torch.full((3, 3, 3, 4), math.nan, device=device)
    assert not myop.trilinear_grid(grid, tensor([[9, 0, 0], [0, -9, 0], [0, 0, math.inf]], device)).any()


@pytest.mark.parametrize("padding", [None, "zeros", "border"])
@pytest.mark.parametrize("axis", range(3))
def test_a_nan_point_spoils_only_its_own_row(device, padding, axis):
    function = functools.partial(myop.trilinear_grid, padding=padding) if padding else myop.trilinear
    values, points = torch.randn((3, 4, 5, 4) if padding else (40, 8, 4), device=device), rays(40).to(device)
    others = torch.arange(40, device=device) != 7
    clean = derivatives(function, [values, points], 1)
    points[7, axis] = math.nan
    out, to_values, to_points = derivatives(function, [values, points], 1)
    assert out[7].isnan().all()
    assert torch.equal(out[others], clean[0][others])
    assert torch.equal(to_points[others], clean[2][others])
    assert to_values.isfinite().all() if padding else torch.equal(to_values[others], clean[1][others])
    assert_close(torch.vmap(function)(values[None], points[None])[0], out)


@pytest.mark.parametrize("autocast", [False, True])
def test_points_are_not_rounded_to_bfloat16(device, autocast):
    grid = torch.zeros(1025, 1, 1, 1, dtype=torch.bfloat16, device=device)
    grid[871] = 1
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        out = myop.trilinear_grid(grid, tensor([[0.7003, 0, 0]], device))
    assert out.item() == pytest.approx(0.554, abs=2e-3)


def test_points_are_not_rounded_to_float32(device):
    point = tensor([[1 - 2**-30, 1, 1]], device, torch.float64)
    corners = tensor([0, 0, 0, 2**31, 0, 0, 0, 0], device)
    assert myop.trilinear(corners.view(1, 8, 1), point).item() == 1
    assert myop.trilinear_grid(corners.view(2, 2, 2, 1), point).item() == 1


def test_a_long_axis_is_located_in_float64(device):
    inputs = [torch.randn(3_000_001, 1, 1, 1, device=device), random_points(100, reach=1).float().to(device)]
    assert_matches_float64(myop.trilinear_grid, reference.trilinear_grid, inputs, order=1)
    assert_close(torch.vmap(myop.trilinear_grid)(*(t[None] for t in inputs))[0], myop.trilinear_grid(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_small_gradients_add_up_in_float32(device, dtype):
    grid = torch.zeros(2, 2, 2, 2, dtype=dtype, device=device, requires_grad=True)
    out = myop.trilinear_grid(grid, torch.zeros(2**16, 3, device=device))
    grad = torch.full_like(out, 2**-13)
    assert torch.autograd.grad(out, grid, grad, retain_graph=True)[0].eq(1).all()
    with deterministic():
        assert torch.autograd.grad(out, grid, grad)[0].eq(1).all()


@pytest.mark.parametrize("spread", [(1, 1, 1), (0, 1, 0), (0, 0, 1), (0, 0, 0), (9, 9, 9)], ids=str)
def test_threads_share_the_grid_however_the_points_lie(spread):
    points = random_points(30_000) * torch.tensor(spread) + 0.01
    inputs = [torch.randn(39, 33, 27, 4, dtype=torch.float64), points]
    assert_matches_float64(myop.trilinear_grid, grid_sample, inputs, order=1)


def test_features_are_kept_only_for_a_gradient_to_the_points(device):
    feats, points = torch.randn(9, 8, 5, device=device, requires_grad=True), rays(9).to(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        myop.trilinear(feats, points)
    assert saved == [points.shape]


def test_a_third_derivative_raises(device):
    point = torch.zeros(1, 3, device=device, requires_grad=True)
    value = myop.trilinear(torch.randn(1, 8, 1, device=device), point)
    for axis in range(2):
        value = torch.autograd.grad(value, point, create_graph=True)[0][0, axis]
    with pytest.raises(NotImplementedError, match="third order"):
        value.backward()


@given(
    sides=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    channels=st.sampled_from([1, 2, 3, 8, 20]),
    padding=st.sampled_from(["zeros", "border"]),
    align_corners=st.booleans(),
    count=st.sampled_from([1, 33, 3000]),
)
def test_a_plane_is_sampled_as_by_grid_sample(device, sides, channels, padding, align_corners, count):
    def theirs(grid, points):
        image, yx = grid.permute(2, 0, 1)[None], points.flip(-1)[None]
        return torch.nn.functional.grid_sample(image, yx, "bilinear", padding, align_corners)[0].permute(
            1, 2, 0
        )

    torch.manual_seed(count)
    # No point lies on an edge between cells, where float32 could choose another gradient.
    points = (torch.randint(-700, 700, (2, count, 2), device=device) + 0.37) / 512
    inputs = [torch.randn(*sides, channels, device=device), points]
    assert_matches_float64(lambda *args: myop.bilinear_grid(*args, padding, align_corners), theirs, inputs, 1)


@pytest.mark.parametrize("shape", [(), (2, 5), (3, 0, 2)])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_grid_takes_points_of_any_shape(device, shape, ordered):
    inputs = [torch.randn(3, 4, 5, 2, device=device), torch.rand(*shape, 3, device=device)]
    with deterministic(ordered):
        assert_matches_float64(myop.trilinear_grid, reference.trilinear_grid, inputs, 2)
