"""A row of the table as a module to export."""

import torch


class Model(torch.nn.Module):
    def __init__(self, row):
        super().__init__()
        self.row = row

    def forward(self, inputs):
        return self.row.call(*inputs)


def varying_dims(row):
    """For each argument, the dimensions that follow the number of points."""
    pairs = zip(row.make(37).values(), row.make(50).values(), strict=True)
    return [[dim for dim in range(a.dim()) if a.shape[dim] != b.shape[dim]] for a, b in pairs]


def dynamic_shapes(row):
    return ([dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in varying_dims(row)],)


def export(row, device):
    return torch.export.export(Model(row), (row.inputs(device),), dynamic_shapes=dynamic_shapes(row))
