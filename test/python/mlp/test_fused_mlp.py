"""What is special to fused_mlp, and its layer."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from helpers import (
    FLOATS,
    NEEDS_CUDA,
    assert_close,
    assert_equal,
    derivatives,
    dtype_name,
    has_tensor_cores,
    in_float64,
    launched_kernels,
    reloaded_script,
)
from mlp.rows import layers
from myop import reference

pytestmark = pytest.mark.kernel

ACTIVATIONS = ["none", "relu", "sigmoid", "softplus", "tanh", "exp"]


def network(module, *activations):
    return lambda input, *weights: module.fused_mlp(input, list(weights), *activations)


def assert_matches(inputs, *activations):
    found = derivatives(network(myop, *activations), inputs, 1)
    expected = derivatives(network(reference, *activations), in_float64(inputs), 1)
    tolerance = 4 * len(inputs) * torch.finfo(inputs[0].dtype).eps
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        # A sum over the rows may cancel, and keeps the errors of its terms.
        assert (ours.cpu() - theirs).norm() <= tolerance * (
            theirs.norm() + 0.5 * max(theirs.numel(), found[0].numel()) ** 0.5
        )


@given(
    widths=st.lists(st.sampled_from([1, 3, 16, 19, 32, 48, 64, 65, 100, 128, 130]), min_size=2, max_size=6),
    rows=st.sampled_from([1, 15, 33, 257, 700]),
    activation=st.sampled_from(["none", "sigmoid", "softplus", "tanh"]),
    output_activation=st.sampled_from(["none", "sigmoid", "softplus", "tanh"]),
    dtype=st.sampled_from(FLOATS),
)
def test_any_layers(device, widths, rows, activation, output_activation, dtype):
    torch.manual_seed(rows)
    inputs = [t.to(device, dtype) for t in (torch.randn(rows, widths[0]), *layers(widths))]
    assert_matches(inputs, activation, output_activation)


def test_layers_too_wide_to_fuse_give_one_result_in_any_layout(device):
    inputs = [t.to(device, torch.float32) for t in (torch.randn(37, 200), *layers([200, 200, 3]))]
    assert torch.equal(network(myop)(*(t.T.contiguous().T for t in inputs)), network(myop)(*inputs))


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize(
    "widths",
    [(32, 64, 16), (31, 64, 64, 3), (64, 128, 128, 128, 128, 16), (20,) * 17, (16,) * 18, (128,) * 17],
)
def test_relu_is_exact_on_small_integers(device, dtype, widths):
    """Each unit has two inputs, or one in a deep network, so every type holds every activation."""
    weights = []
    for weight in layers(widths):
        places = weight.topk(2 if len(widths) < 7 else 1).indices
        signs = torch.where(torch.rand(places.shape) < (0.3 if len(widths) < 7 else 0.02), -1.0, 1.0)
        weights.append(torch.zeros(weight.shape).scatter(1, places, signs))
    inputs = [torch.randint(-2, 3, (600, widths[0])).float(), *weights]
    grad = torch.randint(-1, 2, (600, widths[-1])) * (torch.rand(600, widths[-1]) < 0.2)
    found = []
    for module, tensors in [(myop, [t.to(device, dtype) for t in inputs]), (reference, in_float64(inputs))]:
        out = network(module)(*(t.requires_grad_() for t in tensors))
        found.append([t.to("cpu", dtype) for t in (out, *torch.autograd.grad(out, tensors, grad.to(out)))])
    assert all(t.any() for t in found[1])
    assert_equal(*found)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_an_activation_is_precise_over_its_range(device, activation, dtype):
    sizes = torch.logspace(-6, 1.9, 300)
    inputs = [
        torch.cat([sizes, -sizes])[:, None].to(device, dtype),
        torch.ones(1, 1, device=device, dtype=dtype),
    ]
    found = derivatives(network(myop, "none", activation), inputs, 1)
    expected = derivatives(network(reference, "none", activation), in_float64(inputs), 1)
    eps = torch.finfo(dtype).eps
    # A GPU rounds the product with 1 to 21 bits, which exp multiplies by its argument.
    torch.testing.assert_close(found[0].cpu().double(), expected[0], rtol=700 * eps, atol=0)
    torch.testing.assert_close(found[1].cpu().double(), expected[1], rtol=700 * eps, atol=8 * eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("widths", [(8, 40, 3), (8, 128, 3)])
def test_a_block_sums_many_tiles_in_float32(device, dtype, widths):
    rows = 150_001
    inputs = [t.to(device, dtype) for t in (torch.rand(rows, widths[0]), *layers(widths))]
    found = []
    for module, tensors in [(myop, inputs), (reference, in_float64(inputs))]:
        out = network(module, "tanh")(*(t.requires_grad_() for t in tensors))
        found.append(torch.autograd.grad(out, tensors, torch.full_like(out, 2**-7)))
    for ours, theirs in zip(*found, strict=True):
        assert (ours.cpu() - theirs).norm() <= (2e-3 if dtype == torch.float16 else 1e-5) * theirs.norm()


def test_a_network_that_would_overflow_on_zeros_has_finite_gradients(device):
    inputs = [-torch.ones(1, 16), torch.ones(64, 16), torch.full((1, 64), 0.3)]
    assert_matches([t.to(device, torch.float16) for t in inputs], "softplus", "exp")


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("activation", ["relu", "softplus"])
def test_a_wild_row_spoils_no_other(device, value, activation):
    input, *weights = (t.to(device, torch.float32) for t in (torch.randn(70, 5), *layers((5, 20, 20, 3))))
    function = functools.partial(myop.fused_mlp, weights=weights, activation=activation)
    tame = derivatives(function, [input.clone()], 1)
    input[33, 2] = value
    found = derivatives(function, [input], 1)
    others = torch.arange(70) != 33
    assert_equal([t[others] for t in found], [t[others] for t in tame])
    assert found[0][33].isnan().all() or not math.isnan(value)


@pytest.mark.parametrize(
    ("shape", "widths"), [((), (5, 8, 2)), ((3, 4), (5, 8, 2)), ((3, 0), (5, 2)), ((4,), (5, 0, 2))]
)
def test_any_leading_shape_and_an_empty_layer(device, shape, widths):
    inputs = [t.to(device, torch.float32) for t in (torch.randn(*shape, 5), *layers(widths))]
    assert_matches(inputs, "tanh")


@NEEDS_CUDA
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_name)
def test_the_usual_networks_take_the_fused_kernels(dtype):
    if not has_tensor_cores():
        pytest.skip("needs sm_80")
    inputs = [t.to("cuda", dtype) for t in (torch.randn(999, 31), *layers((31, 64, 64, 3)))]
    launched = launched_kernels(lambda: derivatives(network(myop), inputs, 1))
    assert "mlp::(anonymous namespace)::forward_kernel" in launched
    assert "mlp::(anonymous namespace)::backward_kernel" in launched


def test_the_layer_is_a_chain_of_linear_ones(device):
    layer = myop.nn.FusedMLP(5, 3, 20, 2, "tanh", "sigmoid", device=device)
    assert {name: tuple(t.shape) for name, t in layer.state_dict().items()} == {
        "weights.0": (20, 5),
        "weights.1": (20, 20),
        "weights.2": (3, 20),
    }
    input = torch.randn(4, 6, 5, device=device)
    first, second, third = layer.weights
    expected = (((input @ first.T).tanh() @ second.T).tanh() @ third.T).sigmoid()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for model in (layer, compiled, torch.export.export(layer, (input,)).module(), reloaded_script(layer)):
        assert_close(model(input), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, 3), "positive widths"), ((3, 3, 8, -1), "hidden_layers"), ((3, 3, 8, 1, "gelu"), "gelu")],
)
def test_a_wrong_layer_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        myop.nn.FusedMLP(*arguments)
