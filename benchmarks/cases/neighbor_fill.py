"""neighbor_fill on three maps, with random int32 neighbours and a tenth of the slots empty."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.case import Call, Case, Setup, agrees_with, as_call, torch_rivals
from layerzoo.ops import neighbor_fill

SHAPES = [(32, 64, 1024, 20), (8, 128, 4096, 32), (1, 32, 100_000, 16)]  # B, C, N, K


def plain_fill(x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor) -> tuple[Tensor, ...]:
    slots = neighbors.flatten(1).unsqueeze(1).long()
    index, is_filled = (slots - 1).clamp(min=0), slots > 0
    return tuple(m.gather(2, index.expand(-1, m.shape[1], -1)) * is_filled for m in (x, y, z))


def deterministic(call: Call) -> Call:
    def in_deterministic_mode() -> object:
        torch.use_deterministic_algorithms(True)
        try:
            return call()
        finally:
            torch.use_deterministic_algorithms(False)

    return in_deterministic_mode


def cases(setup: Setup) -> Iterator[Case]:
    device = setup.device
    for shape in SHAPES if device.type == "cuda" else SHAPES[:1]:
        clouds, channels, points, k = shape
        maps = [torch.randn(clouds, channels, points, device=device) for _ in range(3)]
        table = torch.randint(1, points + 1, (clouds, points, k), device=device, dtype=torch.int32)
        table *= torch.rand(table.shape, device=device) >= 0.1
        ours, plain = (as_call(fill, *maps, table) for fill in (neighbor_fill, plain_fill))
        rivals = torch_rivals(plain_fill, *maps, table)
        yield Case("neighbor_fill", str(shape), ours, agrees_with(ours, plain), rivals)

        inputs = (*(features.detach().requires_grad_() for features in maps), table)
        upstream = [torch.randn(clouds, channels, points * k, device=device) for _ in range(3)]
        ours, plain = (as_call(f, *inputs, upstream=upstream) for f in (neighbor_fill, plain_fill))
        repeatable = deterministic(ours)
        yield Case(
            "neighbor_fill + backward",
            str(shape),
            ours,
            agrees_with(ours, plain, atol=2e-5, rtol=1e-6),
            torch_rivals(plain_fill, *inputs, upstream=upstream),
            {"ours, deterministic": repeatable} if device.type == "cuda" else {},
        )
