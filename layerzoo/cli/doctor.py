"""`layerzoo doctor`: what is installed, what runs on each device, and how to mend the rest."""

import argparse
import platform
from collections.abc import Callable
from importlib import metadata

import torch

from layerzoo.native import backend, build, loader, prebuilt, toolchain
from layerzoo.native.errors import Unavailable
from layerzoo.native.targets import driver_release
from layerzoo.ops import knn, neighbor_fill, quadratic_loss

_PACKAGES = ("layerzoo", "torch", "lightning", "hydra-core", "cupy-cuda12x", "cupy-cuda13x")


def run(options: argparse.Namespace) -> int:
    print("Versions")
    _show("Python", lambda: f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        for installed in list(metadata.distributions(name=package))[:1]:
            _show(package, lambda version=installed.version: version)
    _show("CUDA", _cuda_versions)

    print("Toolchain")
    _show("C++", lambda: toolchain.find_cxx().version)
    _show("nvcc", lambda: f"{toolchain.find_nvcc().version} at {toolchain.find_nvcc().path}")
    _show("ninja", toolchain.find_ninja)
    _show("cache", lambda: str(build.cache_folder()))
    _show("prebuilt", lambda: ", ".join(map(str, prebuilt.folders())) or "none")
    _show("backend", loader.mode)

    print("Devices")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    healthy = [_show(device, lambda device=device: _examine(device)) for device in devices]
    return 0 if all(healthy) else 1


def _show(label: str, describe: Callable[..., str]) -> bool:
    try:
        text, works = describe(), True
    except (RuntimeError, AssertionError) as error:
        text, works = str(error), False
    print(f"  {label:<13}{text}", flush=True)
    return works


def _cuda_versions() -> str:
    built, driver = torch.version.cuda, driver_release()
    if driver is None:
        return f"no NVIDIA driver; torch is built for {f'CUDA {built}' if built else 'the CPU'}"
    if built is None or int(built.split(".")[0]) > driver:
        return f"torch can't use this driver; install a torch built for CUDA {driver} or older"
    return f"torch is built for CUDA {built}, and the driver runs CUDA {driver}"


def _examine(device: str) -> str:
    device_type = torch.device(device).type
    if loader.mode() != "reference":
        try:
            loader.locate("neighbor_fill", device_type)
        except Unavailable as error:
            raise Unavailable(f"backend reference, which is slow: {error}") from None
    _self_test(device)
    hardware = (
        torch.cuda.get_device_name(device)
        if device_type == "cuda"
        else f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    )
    return f"backend {backend(device)} ({hardware}); self-test passed"


def _self_test(device: str) -> None:
    """A search, a fill and a loss, forward and backward, on a case worked out by hand."""
    points = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [3, 0, 0]]], device=device)
    x = torch.tensor([[[10.0, 20, 30]]], device=device, requires_grad=True)
    neighbors = knn(points, points, 1, exclude_self=True).index + 1
    loss = quadratic_loss(neighbor_fill(x, x, x, neighbors)[0], reduction="sum")
    found = (loss.item(), torch.autograd.grad(loss, x)[0].flatten().tolist())
    if found != (expected := (1800, [40, 160, 0])):
        raise AssertionError(f"self-test FAILED: expected {expected}, got {found}")
