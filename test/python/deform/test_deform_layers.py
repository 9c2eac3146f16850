"""The deformable layers, and the drop-ins for DCNv2 and Deformable DETR's extension."""

import math

import pytest
import torch
from torch.nn import functional
from torchvision import ops

import myop
from bench.deform import grid_sample_attention
from deform.rows import attention_arguments
from helpers import assert_close, derivatives, noise_like, placed, reloaded_script, run_python
from myop.compat import MultiScaleDeformableAttention as Msda
from myop.compat import dcn_v2


@pytest.mark.parametrize("bias", [False, True])
def test_deform_conv2d_is_torchvision_s_layer(device, bias):
    layers = []
    for kind in (myop.nn.DeformConv2d, ops.DeformConv2d):
        torch.manual_seed(1)
        layers.append(kind(6, 4, (3, 2), 2, (1, 0), (1, 2), 2, bias).to(device))
    ours, theirs = layers
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    inputs = [
        torch.randn(2, channels, *size, device=device)
        for channels, size in [(6, (8, 9)), (36, (4, 4)), (18, (4, 4))]
    ]
    assert_close(ours(*inputs), theirs(*inputs))
    assert_close(reloaded_script(ours)(*inputs[:2]), theirs(*inputs[:2]))


def predicted_by(conv, input, modulated):
    out = conv(input)
    return (
        (out[:, : out.shape[1] // 3 * 2], out[:, out.shape[1] // 3 * 2 :].sigmoid())
        if modulated
        else (out, None)
    )


@pytest.mark.parametrize(("predict", "factor"), [("offset", 1), ("offset_and_mask", 0.5)])
def test_a_layer_that_predicts_starts_as_a_convolution(device, predict, factor):
    layer = myop.nn.DeformConv2d(
        4, 6, 3, 2, 2, 2, bias=False, device=device, predict=predict, offset_groups=2
    )
    input = torch.randn(2, 4, 9, 8, device=device)
    assert_close(layer(input), factor * torch.conv2d(input, layer.weight, None, 2, 2, 2))
    assert list(layer.state_dict()) == ["weight", "conv_offset.weight", "conv_offset.bias"]

    layer.conv_offset.reset_parameters()
    offset, mask = predicted_by(layer.conv_offset, input, factor < 1)
    assert_close(layer(input), ops.deform_conv2d(input, offset, layer.weight, None, 2, 2, 2, mask))
    with pytest.raises(ValueError, match="that it predicts itself"):
        layer(input, offset)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: myop.nn.DeformConv2d(4, 6, 3, groups=4), "groups must divide 4 and 6 channels, got 4"),
        (lambda: myop.nn.DeformConv2d(4, 6, 3, offset_groups=3), "offset_groups must divide 4 channels"),
        (lambda: myop.nn.DeformConv2d(4, 6, 3, predict="mask"), "predict must be None"),
        (lambda: myop.nn.DeformConv2d(4, 6, 1)(torch.ones(1, 4, 2, 2)), "needs an offset"),
        (lambda: myop.nn.DeformAttention(30, n_heads=4), "n_heads must divide d_model"),
        (
            lambda: myop.nn.DeformAttention()(*[torch.ones(1, 1, 4, 3)] * 4),
            r"reference_points must be \[B, Q, L, 2\]",
        ),
        (lambda: dcn_v2.DCNv2(2, 2, 1, 1, 0)(*[torch.ones(1, 4, 2, 2)] * 3), "offset must have 2 channels"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()


SHAPES = [(6, 5), (3, 4)]


def attention_inputs(device, coordinates):
    shapes = torch.tensor(SHAPES)
    inputs = torch.randn(2, 7, 24), torch.rand(2, 7, 2, coordinates), torch.randn(2, 42, 24), shapes
    return [tensor.to(device) for tensor in (*inputs, torch.tensor([0, 30]), torch.rand(2, 42) < 0.2)]


@pytest.mark.parametrize("coordinates", [2, 4], ids=["points", "boxes"])
def test_deform_attention_follows_the_paper(device, coordinates):
    layer = myop.nn.DeformAttention(24, 2, 4, 3).to(device)
    state = {key: torch.randn_like(value) / 4 for key, value in layer.state_dict().items()}
    layer.load_state_dict(state)
    query, references, pixels, shapes, _, padding = inputs = attention_inputs(device, coordinates)

    def linear(name, input):
        return functional.linear(input, state[f"{name}.weight"], state[f"{name}.bias"])

    references = references.view(2, 7, 1, 2, 1, -1)
    offsets = linear("sampling_offsets", query).view(2, 7, 4, 2, 3, 2)
    offsets = offsets / shapes[:, None, [1, 0]] if coordinates == 2 else offsets * references[..., 2:] / 6
    weights = linear("attention_weights", query).view(2, 7, 4, 6).softmax(-1).view(2, 7, 4, 2, 3)
    value = (linear("value_proj", pixels) * ~padding[..., None]).view(2, 42, 4, 6)
    expected = linear(
        "output_proj", grid_sample_attention(value, SHAPES, references[..., :2] + offsets, weights)
    )
    assert_close(layer(*inputs), expected)
    assert_close(reloaded_script(layer)(*inputs), expected)


def test_deform_attention_starts_with_a_direction_for_each_head():
    layer = myop.nn.DeformAttention(16, 2, 8, 3)
    around = torch.tensor([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    expected = around[:, None, None] * torch.tensor([1.0, 2, 3])[:, None]
    assert_close(layer.sampling_offsets.bias.view(8, 2, 3, 2), expected.expand(8, 2, 3, 2))
    nonzero = {name for name, parameter in layer.named_parameters() if parameter.any()}
    assert nonzero == {"sampling_offsets.bias", "value_proj.weight", "output_proj.weight"}


def test_deform_attention_keeps_its_locations_under_autocast(device):
    layer = myop.nn.DeformAttention(1, 1, 1, 1).to(device)
    for projection in (layer.value_proj, layer.output_proj):
        torch.nn.init.ones_(projection.weight)
    pixels = (torch.arange(400.0, device=device) % 2).view(1, -1, 1)
    reference = pixels.new_tensor([300.5 / 400, 0.5]).view(1, 1, 1, 2)  # its one point is a pixel further
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(pixels[:, :1], reference, pixels, torch.tensor([[1, 400]], device=device)).item() == 1


def test_dcn(device):
    layer = dcn_v2.DCN(4, 6, (3, 3), stride=2, padding=1, deformable_groups=2).to(device)
    shapes = {name: tuple(value.shape) for name, value in layer.state_dict().items()}
    assert shapes == {
        "weight": (6, 4, 3, 3),
        "bias": (6,),
        "conv_offset_mask.weight": (54, 4, 3, 3),
        "conv_offset_mask.bias": (54,),
    }
    assert [name for name, value in layer.state_dict().items() if value.any()] == ["weight"]
    assert 0.9 / math.sqrt(36) < layer.weight.abs().max() <= 1 / math.sqrt(36)

    layer.conv_offset_mask.reset_parameters()
    torch.nn.init.normal_(layer.bias)
    input = torch.randn(2, 4, 9, 8, device=device)
    offset, mask = predicted_by(layer.conv_offset_mask, input, True)
    expected = ops.deform_conv2d(input, offset, layer.weight, layer.bias, 2, 1, 1, mask)
    assert_close(layer(input), expected)
    assert_close(dcn_v2.DCNv2.forward(layer, input, offset, mask), expected)
    assert_close(dcn_v2.dcn_v2_conv(input, offset, mask, layer.weight, layer.bias, 2, 1, 1, 2), expected)
    assert_close(reloaded_script(layer)(input), expected)
    assert dcn_v2.DCN(4, 6, 3, 1, 2, dilation=2).to(device)(input).shape == (2, 6, 9, 8)


def test_the_extension_s_two_functions_in_a_batch_that_it_refused(device):
    value, shapes, locations, weights = placed(attention_arguments(67, 3, 2, 4, SHAPES, 2), device).values()
    arguments = value, shapes, shapes.new_tensor([0, 30]), locations, weights
    with torch.autocast(device.type):
        out = Msda.ms_deform_attn_forward(*arguments, 64)
    grads = Msda.ms_deform_attn_backward(*arguments, *noise_like([out], seed=0), 64)
    expected = derivatives(
        lambda value, *rest: grid_sample_attention(value, SHAPES, *rest), [value, locations, weights], 1
    )
    for ours, theirs in zip([out, *grads], expected, strict=True):
        assert ours.dtype == torch.float32
        assert_close(ours, theirs)


def test_levels_in_another_order_are_refused():
    value, shapes, locations, weights = attention_arguments(1, 3, 2, 4, SHAPES, 2).values()
    with pytest.raises(RuntimeError, match="level_start_index must have each level follow"):
        Msda.ms_deform_attn_forward(value, shapes, torch.tensor([12, 0]), locations, weights, 64)


@pytest.mark.parametrize("checked_out", [False, True])
def test_they_are_served_under_their_names(tmp_path, checked_out):
    networks = tmp_path / "networks"
    networks.mkdir()
    (networks / "dla.py").write_text("from .DCNv2.dcn_v2 import DCN\n")
    if checked_out:
        (networks / "DCNv2").mkdir()
        (networks / "DCNv2" / "dcn_v2.py").write_text("import _ext\n")
    script = """if True:
        import myop
        myop.compat.install()
        import dcn_v2, MultiScaleDeformableAttention, networks.dla
        print(networks.dla.DCN is dcn_v2.DCN, dcn_v2.__name__, MultiScaleDeformableAttention.__name__)
    """
    printed = run_python("-c", script, cwd=tmp_path)
    assert printed.split() == ["True", "myop.compat.dcn_v2", "myop.compat.MultiScaleDeformableAttention"]
