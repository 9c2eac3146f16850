"""myop.nn.DepthConv and DepthAvgPool, and DepthAwareCNN's interface."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations

import myop
from helpers import assert_close, load_case, reloaded_script
from myop import nn, reference
from myop.compat import depthconv as compat


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.DepthConv(4, 6, (3, 5), padding="same", dilation=(2, 1), groups=2, alpha=2)
        self.pool = nn.DepthAvgPool(np.int64(3), 1, 1, alpha=0.5)
        self.old = compat.DepthConv(6, 3, 3, 2, 1, 1, False)

    def forward(self, input, depth):
        return self.old(self.pool(self.conv(input, depth), depth), depth)


def images(device, batch=2, height=9, width=11):
    return torch.randn(batch, 4, height, width, device=device), torch.rand(
        batch, 1, height, width, device=device
    )


def assert_trains_alike(module, network, inputs):
    found, wanted = (
        [out := model(*inputs), *torch.autograd.grad(out.square().sum(), list(model.parameters()))]
        for model in (module, network)
    )
    for ours, expected in zip(found, wanted, strict=True):
        assert_close(ours, expected)


def test_the_layers_are_the_operators(device):
    network, (input, depth) = Network().to(device), images(device)
    out = reference.depthconv(input, depth, network.conv.weight, network.conv.bias, 1, 2, (2, 1), 2, 2)
    out = reference.depth_avg_pool(out, depth, 3, 1, 1, 0.5)
    assert_close(network(input, depth), reference.depthconv(out, depth, network.old.weight, None, 2, 1))


@pytest.mark.parametrize(
    "arguments",
    [
        (4, 6, 3),
        (4, 6, (1, 3), (2, 1), (0, 2), (1, 2), 2, False),
        (4, 2, 3, 1, "same", 2),
        (4, 2, 2, 2, "valid"),
    ],
)
def test_depth_conv_stands_in_for_conv2d(arguments):
    conv, layer = torch.nn.Conv2d(*arguments), nn.DepthConv(*arguments)
    layer.load_state_dict(conv.state_dict())
    conv.load_state_dict(layer.state_dict())
    input, depth = images("cpu")
    for ours in (layer, nn.DepthConv.from_conv2d(conv)):
        assert_close(ours(input, torch.zeros_like(depth)), conv(input))


@pytest.mark.parametrize("arguments", [(2,), ((3, 2), None, 1), (3, (1, 2), (0, 1)), (2, 2, 0, False, False)])
def test_depth_avg_pool_stands_in_for_avg_pool2d(arguments):
    input, depth = images("cpu")
    assert_close(
        nn.DepthAvgPool(*arguments)(input, torch.ones_like(depth)), torch.nn.AvgPool2d(*arguments)(input)
    )


def test_from_conv2d_takes_over_the_parameters():
    conv = torch.nn.Conv2d(4, 6, 3, dtype=torch.float64).eval()
    conv.bias.requires_grad_(False)
    state = torch.get_rng_state()
    layer = nn.DepthConv.from_conv2d(conv, alpha=8.3)
    assert torch.equal(torch.get_rng_state(), state)
    assert layer.weight is conv.weight
    assert layer.bias is conv.bias
    assert not layer.training
    assert "alpha=8.3" in repr(copy.deepcopy(layer))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.DepthConv(1, 1, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.DepthConv(1, 1, 2, padding="same"), "uneven"),
        (lambda: nn.DepthConv(1, 1, 3, 2, "same"), "strided"),
        (lambda: nn.DepthConv(1, 1, 3, alpha=-1), "alpha"),
        (lambda: nn.DepthAvgPool(3, ceil_mode=True), "ceil_mode"),
        (lambda: nn.DepthAvgPool(3, padding=1, count_include_pad=False), "count_include_pad"),
        (lambda: nn.DepthAvgPool(3, divisor_override=1), "divisor_override"),
        (lambda: nn.DepthAvgPool((3, 3, 3)), "kernel_size"),
        (lambda: nn.DepthConv.from_conv2d(torch.nn.Conv2d(1, 1, 3, padding_mode="circular")), "padding_mode"),
        (lambda: nn.DepthConv.from_conv2d(torch.nn.ConvTranspose2d(1, 1, 3)), "must be an nn.Conv2d"),
        (lambda: nn.DepthConv.from_conv2d(torch.nn.LazyConv2d(1, 3)), "plain parameter"),
        (lambda: nn.DepthConv.from_conv2d(parametrizations.weight_norm(torch.nn.Conv2d(1, 1, 3))), "plain"),
    ],
)
def test_an_option_that_the_operator_lacks_raises(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_script_save_and_load(device):
    network = Network().to(device)
    assert_trains_alike(reloaded_script(network), network, images(device))


def test_a_scripted_caller_may_pass_one_number_or_two():
    def pool_twice(input: torch.Tensor, depth: torch.Tensor) -> torch.Tensor:
        return myop.depth_avg_pool(input, depth, (3, 1), 1, [1, 0]) + compat.depth_avgpooling(
            input, depth, 3, 1, 1
        )

    inputs = images("cpu")
    assert torch.equal(reloaded_script(pool_twice)(*inputs), pool_twice(*inputs))


@pytest.mark.parametrize(
    "memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)
def test_one_compilation_serves_every_image_size(device, memory_format):
    torch.compiler.reset()
    network = Network().to(device, memory_format=memory_format)
    compiled = torch.compile(network, fullgraph=True, dynamic=True)
    assert_trains_alike(compiled, network, images(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(3, 20, 7), (5, 6, 30)]:
            assert_trains_alike(compiled, network, images(device, *sizes))


def test_export_with_every_image_size_dynamic():
    network = Network()
    batch, height, width = (torch.export.Dim(name, min=3) for name in ("batch", "height", "width"))
    sizes = {0: batch, 2: height, 3: width}
    program = torch.export.export(network, images("cpu", 5), dynamic_shapes=(sizes, sizes))
    inputs = images("cpu", 3, 20, 7)
    assert_close(program.module()(*inputs), network(*inputs))


def test_autocast_trains_float32_parameters(device):
    network, inputs = Network().to(device), images(device)
    wanted = torch.autograd.grad(network(*inputs).sum(), list(network.parameters()))
    with torch.autocast(device.type, torch.bfloat16):
        out = network(*inputs)
        found = torch.autograd.grad(out.sum(), list(network.parameters()))
    assert out.dtype == torch.bfloat16
    for ours, expected in zip(found, wanted, strict=True):
        assert_close(ours, expected, torch.bfloat16, roundings=3)


def test_depth_aware_cnns_interface_gives_its_results(device, data_folder):
    case = load_case(data_folder, "depthconv", device)
    layer = compat.DepthConv(5, 7, kernel_size=3, stride=1, padding=2, dilation=2, bias=False).to(device)
    layer.load_state_dict({"weight": case["weight"]})
    assert_close(layer(case["input"], case["depth"]), case["out"])
    assert_close(compat.depth_conv(case["input"], case["depth"], case["weight"], None, 1, 2, 2), case["out"])
    case = load_case(data_folder, "depth_avg_pool", device)
    assert_close(compat.Depthavgpooling(3, padding=1)(case["input"], case["depth"]), case["out"])
    assert_close(compat.depth_avgpooling(case["input"], case["depth"], padding=1), case["out"])


def test_a_checkpoint_in_the_format_of_old_torch_loads():
    """DepthAwareCNN keeps each layer first in a Sequential, which it walks through by hand."""
    old = {"layers.0.weight": torch.randn(6, 4, 3, 3), "layers.0.bias": torch.randn(6)}
    file = io.BytesIO()
    torch.save(old, file, _use_new_zipfile_serialization=False)
    module = torch.nn.ModuleDict({"layers": torch.nn.Sequential(compat.DepthConv(4, 6, 3), torch.nn.ReLU())})
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    input, depth = images("cpu")
    assert_close(module["layers"][0](input, depth), reference.depthconv(input, depth, *old.values()))
