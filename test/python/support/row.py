"""What the table of operators says about each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import myop
from myop import reference

# From the arguments to replacements for some, each with a part of the message that it must give.
Mistakes = Callable[..., list[tuple[dict[str, object], str]]]


def changed(tensor, position, value):
    copy = tensor.clone()
    copy.view(-1)[position] = value
    return copy


def with_lists(arguments):
    """As keywords for the operator."""
    keywords = {}
    for name, value in arguments.items():
        base, bracket, _ = name.partition("[")
        keywords[base] = [*keywords.get(base, []), value] if bracket else value
    return keywords


def uneven_offsets(total, segments):
    """The first segment is empty, and the second long."""
    inner = torch.randint(total // 2, total + 1, (segments - 2,)).sort().values
    return torch.cat([torch.tensor([0, 0]), inner.clamp(max=max(total - 1, 0)), torch.tensor([total])])


def wrong_offsets(offsets, name="offsets"):
    last = int(offsets[-1])
    return [
        ({name: changed(offsets, position, value)}, f"{name} must rise from 0 to")
        for position, value in [(0, 1), (-1, last + 1), (1, -1), (1, last)]
    ]


@dataclass(frozen=True)
class Row:
    name: str
    # From a number of points to the tensor arguments by name, in float64, int64 or bool on the CPU.
    # One in int32 must be that. The members of a list are named like "weights[0]".
    make: Callable[[int], dict[str, torch.Tensor]]
    options: dict[str, object] = field(default_factory=dict)
    variant: str = ""
    geometry: tuple[str, ...] = ()  # arguments with a floating type of their own
    lowered: tuple[str, ...] = ()  # arguments that autocast lowers
    widened: tuple[str, ...] = ()  # and those that it makes float32
    checked: tuple[str, ...] = ()  # floating arguments of which some values are refused
    finite: tuple[str, ...] = ()  # arguments in which a value that is not finite may reach every result
    spreads: tuple[str, ...] = ()  # and those in which it may reach every gradient
    stepwise: tuple[str, ...] = ()  # floating arguments that only choose among steps, and have no gradient
    promotes: bool = False  # whether the result has the promoted type of features and geometry
    order: int = 2  # of the derivatives that it promises
    roundings: int = 1  # to a 16-bit type, on the way to a result or a gradient
    torch_func: bool = True
    sync: bool = False  # whether the results' sizes depend on the data
    opaque: bool = (
        False  # whether the last result is a plan, which differs between devices and is not compared
    )
    wrong: Mistakes = lambda **_: []  # shapes, types and options
    wrong_values: Mistakes = lambda **_: []  # indices and offsets

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def __post_init__(self):
        with torch.random.fork_rng(devices=[]):
            sample = self.make(1)
        object.__setattr__(self, "names", list(sample))
        object.__setattr__(self, "floats", [name for name in sample if sample[name].is_floating_point()])
        object.__setattr__(self, "indices", [name for name in sample if sample[name].dtype == torch.int64])
        defaults = {argument.name: argument.default_value for argument in self.overload._schema.arguments}
        object.__setattr__(self, "_defaults", defaults | self.options)

    def arguments(self, device, dtype=torch.float32, count=37, geometry_dtype=None, index_dtype=torch.int64):
        dtypes = dict.fromkeys(self.geometry, geometry_dtype or torch.promote_types(dtype, torch.float32))
        dtypes |= dict.fromkeys(self.indices, index_dtype)
        dtypes = dict.fromkeys(self.floats, dtype) | dtypes
        return {name: tensor.to(device, dtypes.get(name)) for name, tensor in self.make(count).items()}

    def inputs(self, *args, **kwargs):
        return list(self.arguments(*args, **kwargs).values())

    def positional(self, inputs):
        """Every argument of the schema, in its order."""
        given = with_lists(dict(zip(self.names, inputs, strict=True)))
        return [given.get(name, default) for name, default in self._defaults.items()]

    def visible(self, results):
        return results[:-1] if self.opaque else results

    def call(self, *inputs):
        return self.visible(getattr(myop, self.name)(*self.positional(inputs)))

    def reference(self, *inputs):
        return self.visible(getattr(reference, self.name)(*self.positional(inputs)))

    @functools.cached_property
    def overload(self):
        return getattr(torch.ops.myop, self.name).default
