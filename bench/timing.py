"""The one timer, and the other measurements taken of a step."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

_RUNS = 15
_RUNS_IF_SLOW = 3
_SLOW_MS = 100
_TURNS = 201
TURNS_IF_LONG = 11
_CPU_WARM_UP_S = 1
_FLUSH_BYTES = 256 << 20  # several times any GPU's L2 cache
_BUSY_CYCLES = 8_000_000  # about 4 ms


def _cpu_ms(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return (time.perf_counter() - start) * 1e3


def _cuda_ms(step: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    # The step is queued while the GPU is still busy. That hides Python's time, but not a synchronisation.
    torch.cuda._sleep(_BUSY_CYCLES)
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _cuda_wall_ms(step: Callable[[], object]) -> float:
    def to_the_end() -> None:
        step()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return _cpu_ms(to_the_end)


def median_ms(step: Callable[[], object], device: torch.device, wall: bool = False) -> float:
    """The median time of a step that has already run once."""
    run = _cpu_ms if device.type != "cuda" else _cuda_wall_ms if wall else _cuda_ms
    # A virtual machine may take a while to back the pages that a step's results land on.
    warm_until = time.perf_counter() + (_CPU_WARM_UP_S if device.type == "cpu" else 0)
    first = run(step)
    while time.perf_counter() < warm_until:
        first = run(step)
    runs = _RUNS_IF_SLOW if first > _SLOW_MS else _RUNS
    return statistics.median([first, *(run(step) for _ in range(runs - 1))])


def median_ms_in_turns(steps: Sequence[Callable[[], object]], turns: int = _TURNS) -> list[float]:
    """For CPU steps. They alternate, so that a change in the machine's speed reaches them all."""
    rounds = [[_cpu_ms(step) for step in steps] for _ in range(turns)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def copy_bytes_per_ms(device: torch.device) -> float:
    """The rate of a large copy, counting the bytes read and the bytes written."""
    source = torch.rand(1 << 28, device=device)
    target = source.clone()
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source), device)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that the step holds at once, with its results and without its inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(
        itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0)
    )
