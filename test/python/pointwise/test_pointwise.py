import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from helpers import FLOATS, INTEGERS, assert_matches_float64, dtype_name

pytestmark = pytest.mark.kernel


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def sample(shape, dtype, device):
    """Values from all over the type's range, so that integer products overflow."""
    if dtype.is_floating_point:
        return (10 * torch.randn(shape)).to(device, dtype)
    if dtype == torch.bool:
        return (torch.rand(shape) < 0.5).to(device)
    return torch.randint(-(2**62), 2**62, shape).to(device, dtype)


def test_mymul_keeps_integers(device):
    a, b, product = torch.tensor([[1, 2, 3], [4, 5, 6], [4, 10, 18]], device=device)
    assert_equal(myop.mymul(a, b), product)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=dtype_name)
@pytest.mark.parametrize("shape", [(), (1,), (15,), (64, 33), (100_003,)], ids=str)
def test_equal_to_torch_in_each_type(device, dtype, shape):
    a, b = sample(shape, dtype, device), sample(shape, dtype, device)
    assert_equal(myop.myrelu(a), torch.relu(a))
    assert_equal(myop.mymul(a, b), torch.mul(a, b))


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_myrelu_on_special_values(device, dtype):
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, torch.finfo(dtype).tiny / 4, -1.0] * 9
    x = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    ours, theirs = myop.myrelu(x), torch.relu(x)
    assert_equal(ours, theirs)
    assert_equal(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), ()), ((), (5,)), ((), ()), ((5,), (1,))], ids=str)
def test_mymul_promotes_like_torch(device, shapes):
    for dtypes in itertools.product([*FLOATS, *INTEGERS, torch.bool], repeat=2):
        a, b = (sample(shape, dtype, device) for shape, dtype in zip(shapes, dtypes, strict=True))
        assert_equal(myop.mymul(a, b), torch.mul(a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int32], ids=dtype_name)
def test_mymul_takes_a_cpu_scalar_on_any_device(device, dtype):
    tensor = torch.tensor([1e-3, 0.5, 2], device=device).to(dtype)
    scalar = torch.tensor(1e5)  # beyond float16
    assert_equal(myop.mymul(tensor, scalar), torch.mul(tensor, scalar))
    assert_equal(myop.mymul(scalar, tensor), torch.mul(scalar, tensor))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=dtype_name)
def test_mymul_on_wide_unsigned_types(device, dtype):
    a, b = sample((100,), dtype, "cpu"), sample((100,), dtype, "cpu")
    assert myop.mymul(a.to(device), b.to(device)).tolist() == torch.mul(a, b).tolist()


@given(
    dims=st.lists(st.tuples(st.sampled_from([0, 1, 2, 2, 3, 3, 8]), st.sampled_from("ab=")), max_size=6),
    dropped=st.integers(0, 2),
    dtype=st.sampled_from(FLOATS + INTEGERS),
)
def test_mymul_broadcasts_like_torch(device, dims, dropped, dtype):
    a = sample([1 if kept == "b" else size for size, kept in dims], dtype, device)
    b = sample([1 if kept == "a" else size for size, kept in dims][dropped:], dtype, device)
    assert_equal(myop.mymul(a, b), a * b)
    assert_equal(myop.mymul(b, a), b * a)


@pytest.mark.parametrize(
    "shapes", [((2, 1) * 4, (1, 3) * 4), ((301, 1, 24), (17, 24)), ((9001, 7), (9001, 1))], ids=str
)
def test_mymul_gradients_sum_over_broadcast_dimensions(device, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]
    assert_matches_float64(myop.mymul, torch.mul, inputs, order=2)
