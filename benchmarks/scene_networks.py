"""Times the scene networks: a training step on four clouds, and labelling one.

python -m benchmarks.scene_networks [--clouds FILE]
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.clouds import load_clouds
from layerzoo.models import LitePT, PointTransformerV3, SpUNet
from layerzoo.nn import CrossEntropyLoss, CrossEntropyLovaszLoss

# Each with the loss of its authors' recipe.
NETWORKS = {
    SpUNet: CrossEntropyLoss,
    PointTransformerV3: CrossEntropyLovaszLoss,
    LitePT: CrossEntropyLovaszLoss,
}
VOXEL_SIZES = {"sweep": 0.05, "scan": 0.15}
CLASSES, FEATURES, WARM_UP = 19, 4, 3


def turned_cells(points: Tensor, size: float) -> list[Tensor]:
    """The occupied cells of the cloud turned four ways about z, shuffled."""
    clouds = []
    for angle in (math.radians(23 * number) for number in range(4)):
        cos, sin = math.cos(angle), math.sin(angle)
        turned = points.double() @ torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]).double()
        cells = ((turned - turned.amin(0)) / size).floor().unique(dim=0).float()
        clouds.append(cells[torch.randperm(len(cells))])
    return clouds


def batch_of(clouds: Sequence[Tensor], step: int) -> tuple[Tensor, ...]:
    """Points, features, offsets and labels. No two steps have the same sizes."""
    clouds = [cloud[step:] for cloud in clouds]
    points = torch.cat(clouds)
    offsets = F.pad(torch.tensor([len(cloud) for cloud in clouds]).cumsum(0), (1, 0))
    features = torch.randn(len(points), FEATURES, device=points.device)
    labels = torch.randint(CLASSES, (len(points),), device=points.device)
    return points, features, offsets.to(points.device), labels


def training_step(model: nn.Module, dtype: torch.dtype) -> Callable[..., None]:
    loss_of = NETWORKS[type(model)]()
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    scaler = torch.GradScaler(enabled=dtype == torch.float16)

    def step(points: Tensor, features: Tensor, offsets: Tensor, labels: Tensor) -> None:
        with torch.autocast("cuda", dtype):
            loss = loss_of(model(points, features, offsets), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def label(model: nn.Module, dtype: torch.dtype, *batch: Tensor) -> None:
    with torch.inference_mode(), torch.autocast("cuda", dtype):
        model(*batch[:3]).argmax(1)


def measure(call: Callable[..., None], clouds: Sequence[Tensor], steps: int) -> tuple[float, float]:
    """The median milliseconds, each from an idle device to an idle one, and the peak megabytes."""
    seconds = []
    torch.cuda.reset_peak_memory_stats()
    for step in range(WARM_UP + steps):
        batch = batch_of(clouds, step)
        torch.cuda.synchronize()
        began = time.perf_counter()
        call(*batch)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[WARM_UP:]) * 1e3, torch.cuda.max_memory_allocated() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clouds", type=Path, help="an .npz file of clouds (default: generated)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    dtype = getattr(torch, options.dtype)
    for name, size in VOXEL_SIZES.items():
        points = load_clouds(name, options.clouds)[0]
        clouds = [cells.cuda() for cells in turned_cells(points, size)]
        print(f"four of {name}: {sum(map(len, clouds)):,} voxels")
        for network in NETWORKS:
            model = network(CLASSES, in_features=FEATURES, voxel_size=1).cuda()
            step, megabytes = measure(training_step(model, dtype), clouds, options.steps)
            alone, _ = measure(partial(label, model.eval(), dtype), clouds[:1], options.steps)
            print(
                f"  {network.__name__}: a step {step:.1f} ms, {megabytes:.0f} MB; "
                f"labelling one cloud {alone:.1f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
