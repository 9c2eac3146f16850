"""The drop-in for tiny-cuda-nn."""

import copy
import io
import json
import warnings

import numpy as np
import pytest
import torch

from myop.compat import tinycudann as tcnn

GRID = {
    "otype": "HashGrid",
    "n_levels": 4,
    "log2_hashmap_size": 8,
    "base_resolution": 3,
    "per_level_scale": 1.5,
}
MLP = {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 1}


def relative_error(ours, theirs):
    return float((ours.detach().float() - theirs).norm() / theirs.norm())


def test_matches_the_original(device, data_folder):
    with np.load(data_folder / "conformance" / "tinycudann.npz") as file:
        stored = dict(file)
    cases = [key.removesuffix(".config") for key in stored if key.endswith(".config")]
    assert len(cases) == 19
    for case in cases:
        config = json.loads(str(stored[f"{case}.config"]))
        config |= {"dtype": torch.float32} if "dtype" in config else {}
        module = getattr(tcnn, config.pop("module"))(**config).to(device)
        params, input, grad, *expected = (
            torch.from_numpy(stored[f"{case}.{name}"]).to(device)
            for name in ("params", "input", "grad_out", "out", "grad_input", "grad_params")
        )
        module.load_state_dict({"params": params})
        out = module(input.requires_grad_())
        assert (out.dtype, out.shape[1]) == (config.get("dtype", torch.float16), module.n_output_dims)
        out.backward(grad.to(out.dtype))
        for ours, theirs in zip((out, input.grad, module.params.grad), expected, strict=True):
            if theirs.numel():
                assert relative_error(ours, theirs) <= (1e-4 if "dtype" in config else 3e-3), case


def field(device, network=MLP, grid=GRID):
    module = tcnn.NetworkWithInputEncoding(3, 2, grid, network).to(device)
    torch.nn.init.normal_(module.params, std=0.2)
    return module


def test_small_gradients_survive_float16(device):
    module, x = field(device), torch.rand(300, 3, device=device, requires_grad=True)
    out = module(x)
    large, small = (
        torch.autograd.grad(out, (x, module.params), torch.full_like(out, size), retain_graph=True)
        for size in (2**-4, 2**-21)
    )
    for ours, theirs in zip(small, large, strict=True):
        assert relative_error(ours * 2**17, theirs) < 0.02


def test_a_loss_on_normals_has_the_gradient_of_float32(device):
    half, single = (
        tcnn.Encoding(3, GRID | {"interpolation": "Smoothstep"}, dtype=dtype).to(device)
        for dtype in (None, torch.float32)
    )
    half.params.data.normal_()
    single.load_state_dict(half.state_dict())
    x = torch.rand(200, 3, device=device, requires_grad=True)
    found = []
    for module in (half, single):
        values = module(x).float().sum(1)
        (normals,) = torch.autograd.grad(values.sum(), x, create_graph=True)
        found.append(torch.autograd.grad(normals.square().mean() + 100 * values.mean(), (x, module.params)))
    for ours, theirs in zip(*found, strict=True):
        assert relative_error(ours, theirs) < 3e-3


@pytest.mark.parametrize("output_activation", ["None", "Softplus"])
def test_softplus_is_ten_times_as_sharp(device, output_activation):
    config = MLP | {"n_hidden_layers": 2, "activation": "softplus", "output_activation": output_activation}
    module, x = tcnn.Network(16, 16, config).to(device), torch.randn(50, 16, device=device)
    first, second, third = module.params.detach().split([512, 1024, 512])
    softplus = torch.nn.Softplus(10)
    expected = softplus(softplus(x @ first.view(32, 16).T) @ second.view(32, 32).T) @ third.view(16, 32).T
    assert relative_error(module(x), expected if output_activation == "None" else softplus(expected)) < 3e-3


def test_a_composite_aligns_a_grid_and_pads_what_precedes_it(device):
    nested = [{"otype": "Identity", "n_dims_to_encode": 3, "scale": 2}, GRID | {"n_features_per_level": 4}]
    module = tcnn.Encoding(5, {"otype": "Composite", "nested": nested}, dtype=torch.float32).to(device)
    alone = tcnn.Encoding(2, nested[1], dtype=torch.float32).to(device)
    x = torch.rand(9, 5, device=device)
    assert torch.equal(module(x), torch.cat([2 * x[:, :3], torch.ones_like(x[:, :1]), alone(x[:, 3:])], 1))


def test_an_optimizer_may_step_between_the_passes(device):
    module, x = field(device), torch.rand(20, 3, device=device)
    first, second = module(x).sum(), module(x).sum()
    (expected,) = torch.autograd.grad(first, module.params)
    with torch.no_grad():
        module.params *= 2
    assert relative_error(torch.autograd.grad(second, module.params)[0], expected) < 1e-3


@pytest.mark.parametrize("to_x", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_empty_params_have_a_gradient(device, to_x, create_graph):
    module = tcnn.Encoding(3, {"otype": "Identity"}, dtype=torch.float32).to(device)
    x = torch.rand(5, 3, device=device, requires_grad=to_x)
    out = module(x)
    assert out.data_ptr() != x.data_ptr()
    assert torch.autograd.grad(out.sum(), module.params, create_graph=create_graph)[0].shape == (0,)


def test_a_dense_grid_has_the_originals_size():
    assert len(tcnn.Encoding(2, {"otype": "DenseGrid", "n_levels": 12}).params) == 2 * 166_384


def test_the_seed_alone_decides_the_start():
    first, again, other = (tcnn.NetworkWithInputEncoding(3, 3, GRID, MLP, seed).params for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first[:1024].abs().max().item() == pytest.approx((6 / 48) ** 0.5, rel=0.02)
    assert first[1024:].abs().max().item() == pytest.approx(1e-4, rel=0.02)


def test_a_module_is_copied_and_pickled_and_ignores_autocast(device):
    module, x, file = field(device), torch.rand(7, 3, device=device), io.BytesIO()
    torch.save(module, file)
    for twin in (copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(twin(x), module(x))
    module(x[:0]).sum().backward()
    assert not module.params.grad.any()


def test_only_the_originals_states_are_warned_of():
    module = tcnn.Encoding(3, {"otype": "HashGrid", "log2_hashmap_size": 16})
    with pytest.warns(UserWarning, match=r"before 2\.0 did not hash levels \[12\]"):
        module.load_state_dict({"params": module.params})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module.load_state_dict(module.state_dict())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tcnn.Encoding(3, {"otype": "OneBlob"}), "has no otype 'OneBlob'"),
        (lambda: tcnn.Encoding(3, GRID | {"interpolation": "Nearest"}), "has no interpolation 'Nearest'"),
        (lambda: tcnn.Encoding(3, GRID | {"type": "Tiled"}), "has no type 'Tiled'"),
        (lambda: tcnn.Encoding(3, GRID | {"hash": "Prime"}), "has no hash 'Prime'"),
        (lambda: tcnn.Encoding(5, GRID), "2, 3 or 4 dimensions, got 5"),
        (
            lambda: tcnn.Encoding(2, {"otype": "Composite", "nested": [GRID | {"n_dims_to_encode": 3}]}),
            "more than",
        ),
        (lambda: tcnn.Network(3, 3, MLP | {"activation": "Sine"}), "has no activation 'Sine'"),
        (lambda: tcnn.Network(3, 3, MLP)(torch.zeros(2, 4)), r"must be \[N, 3\], got \[2, 4\]"),
    ],
)
def test_what_it_lacks_is_named(mistake, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        mistake()
