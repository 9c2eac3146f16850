"""``python -m myop`` describes the build and the machine, for checking an install or reporting a bug."""

import platform

import torch

from myop import _library


def _architecture_name(cmake_name: str) -> str:
    number, _, kind = cmake_name.partition("-")
    if not number[:1].isdigit():
        return cmake_name
    return {"real": f"sm_{number}", "virtual": f"PTX {number}"}.get(kind, f"sm_{number} + PTX")


def _gpu_name(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})"


def main() -> None:
    build = _library.build_info()
    architectures = [_architecture_name(name) for name in build.cuda_architectures.split(";") if name]
    rows = {
        "myop": build.version,
        "library": _library.library_path(),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (built against {build.torch})",
        "CUDA": f"nvcc {build.cuda}" if architectures else "none: this is a CPU-only build",
        "GPU architectures": ", ".join(architectures) or "none",
        "GPUs": ", ".join(_gpu_name(index) for index in range(torch.cuda.device_count())) or "none",
        "CPU instruction set": torch.ops.myop._cpu_isa(),
        "CPU threads": torch.get_num_threads(),
    }
    for label, value in rows.items():
        print(f"{label:<21}{value}")


if __name__ == "__main__":
    main()
