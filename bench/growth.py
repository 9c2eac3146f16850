"""How myop's time and memory grow when a row's job is ten times as large."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from bench import timing
from bench.families import Family
from bench.rows import Row

FACTOR = 10


@dataclass(frozen=True)
class Growth:
    work: str
    step: str
    ms: list[float]  # at the usual size, and at the larger
    peak_mib: list[float]

    @property
    def of_time(self) -> float:
        return self.ms[1] / self.ms[0]

    @property
    def of_memory(self) -> float:
        return (
            self.peak_mib[1] / self.peak_mib[0] if self.peak_mib[0] else 1
        )  # a CUDA graph allocates nothing


def _costs(row: Row, device: torch.device) -> tuple[float, float]:
    row.ours()
    return timing.median_ms(row.ours, device, row.wall), timing.peak_bytes(row.ours, device) / 2**20


def measure(family: Family, device: torch.device, wanted: Callable[[Row], bool]) -> Iterator[Growth]:
    """The two sizes take turns, so that a change in the machine's speed reaches both."""
    for usual, larger in zip(family(device, 1), family(device, FACTOR), strict=True):
        if wanted(usual):
            ms, peak_mib = zip(_costs(usual, device), _costs(larger, device), strict=True)
            yield Growth(usual.work, usual.step, list(ms), list(peak_mib))
