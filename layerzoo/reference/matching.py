"""The auction of csrc/matching, one pair of clouds at a time, with all bids of a round at once."""

import math

import torch
from torch import Tensor

_ROWS_AT_ONCE = 1024


def match_points(
    x: Tensor, y: Tensor, tolerance: float, print_failure: bool
) -> tuple[Tensor, Tensor]:
    """Return the row of `y` for each row of `x`, `(B, N)`, and the proven relative error `(B,)`."""
    match = torch.empty(x.shape[:2], dtype=torch.int64, device=x.device)
    errors = []
    for b in range(len(x)):
        owner, error = _solve_pair(x[b], y[b], tolerance)
        match[b] = owner.argsort()
        errors.append(error)
        if print_failure and error > tolerance:
            print(
                f"earth_movers_distance proved a relative error of {error:.3g} for pair {b}, "
                f"not {tolerance:.3g}"
            )
    return match, x.new_tensor(errors)


def _solve_pair(x: Tensor, y: Tensor, tolerance: float) -> tuple[Tensor, float]:
    count, dimensions = x.shape
    owner = torch.arange(count, device=x.device)
    if count == 0:
        return owner, 0.0
    reach = (torch.cat([x, y]) - x[0]).norm(dim=1).max()
    if not (8 * reach * reach).isfinite():
        return owner, math.inf

    rounding = torch.finfo(x.dtype).eps
    summing = rounding + count * math.ulp(1.0)
    measuring = (dimensions + 6) * rounding + summing
    step, finest, bound = float(reach) / 4, 4 * rounding * float(reach), 0.0
    price = -_best_values(y, x, x.new_zeros(count))
    while True:
        held, best = (x[owner] - y).norm(dim=1), _best_values(x[owner], y, price)
        cost, magnitude = _total(held), _total(best.abs()) + _total(price.abs())
        bound = max(bound, _total(best) - _total(price) - summing * magnitude)
        error = cost * (1 + measuring) / bound - 1 if bound else math.inf if cost else 0.0
        if error <= tolerance or step <= finest:
            return owner, error
        step = max(min(max(1.4 * tolerance * bound / count, step / 5), step / 2), finest)
        leaves = held + price - best > step
        bidders, owner = owner[leaves], owner.masked_fill(leaves, -1)
        while len(bidders):
            bidders = _hold_round(x, y, bidders, owner, price, step)


def _hold_round(
    x: Tensor, y: Tensor, waiting: Tensor, owner: Tensor, price: Tensor, step: float
) -> Tensor:
    """Updates `owner` and `price`, and returns who still holds no point."""
    bidders, later = waiting[:_ROWS_AT_ONCE], waiting[_ROWS_AT_ONCE:]
    values, points = _values(x[bidders], y, price).topk(2, largest=False)
    point = points[:, 0]
    least_raise = 2 * torch.finfo(x.dtype).eps * price[point].abs()
    bid = price[point] + torch.maximum(values[:, 1] - values[:, 0] + step, least_raise)
    price.scatter_reduce_(0, point, bid, "amax")
    highest = bidders.where(bid == price[point], -1)
    wins = torch.full_like(owner, -1).scatter_reduce(0, point, highest, "amax")[point] == bidders
    displaced = owner[point[wins]]
    owner[point[wins]] = bidders[wins]
    return torch.cat([later, bidders[~wins], displaced[displaced >= 0]])


def _values(bidders: Tensor, points: Tensor, price: Tensor) -> Tensor:
    return (bidders[:, None] - points).norm(dim=2) + price


def _best_values(bidders: Tensor, points: Tensor, price: Tensor) -> Tensor:
    parts = bidders.split(_ROWS_AT_ONCE)
    return torch.cat([_values(some, points, price).amin(dim=1) for some in parts])


def _total(values: Tensor) -> float:
    return math.fsum(values.tolist())
