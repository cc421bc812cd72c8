"""For which sizes a traced program holds. ONNX and compiled packages never check that."""

from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram

from layerzoo.errors import UserError
from layerzoo.inference.export.inputs import Inputs

_CLOUDS = (2, 3, 64)  # One is tried by running: most conditions against it are about strides.
_POINTS = [2**power + odd for power in range(4, 21) for odd in (0, 1)]


def fewest_points(program: ExportedProgram, inputs: Inputs) -> int:
    """In a cloud, or in a packed batch. Raises if the program has any other limit."""
    fewest = inputs.traced_points
    while fewest > 1 and not any(_unmet(program, inputs, 2, fewest // 2)):
        fewest //= 2
    fewest = next(
        points
        for points in range(max(fewest // 2, 1), fewest + 1)
        if not any(_unmet(program, inputs, 2, points))
    )
    for points in (fewest, *(points for points in _POINTS if points > fewest)):
        for clouds in _CLOUDS:
            for condition in _unmet(program, inputs, clouds, points):
                raise UserError(
                    f"The model's code branches on a size, so its trace holds only while "
                    f"{condition}. Take one path under torch.compiler.is_exporting()."
                )
    return fewest


def _unmet(program: ExportedProgram, inputs: Inputs, clouds: int, points: int) -> Iterator[str]:
    given = {"B": clouds, "B + 1": clouds + 1, "N": points, "P": points}
    nodes = program.graph.find_nodes(op="placeholder")[-len(inputs.axes()) :]
    letters: dict[Any, str] = {}
    for node, shape in zip(nodes, inputs.axes().values(), strict=True):
        for size, letter in zip(node.meta["val"].shape, shape, strict=True):
            if isinstance(letter, str):
                letters[size.node.expr], environment = letter, size.node.shape_env
    values = {symbol: given[letter] for symbol, letter in letters.items()}
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        if condition.xreplace(values) == False:  # noqa: E712 (it may be sympy's, or undecided)
            text = str(condition)
            for symbol, letter in letters.items():
                text = text.replace(str(symbol), letter)
            yield text
