"""`layerzoo export`: writes a checkpoint's model in a form that runs without its code."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)

    from layerzoo.inference.export import export_checkpoint

    exported = export_checkpoint(
        options.checkpoint,
        options.out,
        compiled=options.aoti,
        device=options.device,
        trust=options.trust,
    )
    axes = exported.inputs.axes().items()
    shapes = ", ".join(f"{name} ({', '.join(map(str, shape))})" for name, shape in axes)
    limit = f", with {exported.fewest_points} points or more" if exported.fewest_points > 1 else ""
    print(f"Wrote {options.out}, which takes {shapes}{limit}.")
    print(f"On clouds of other sizes, it matches the model to a relative {exported.error:.0e}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="layerzoo export",
        description="Write a checkpoint's model for any number of clouds and points, and check "
        "the file against it.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, or a run folder")
    add("--out", type=Path, required=True, metavar="FILE",
        help="NAME.onnx for ONNX, or NAME.pt2 for a torch.export program")  # fmt: skip
    add("--aoti", action="store_true", help="make the .pt2 a compiled package, which C++ can run")
    add("--device", default="cpu", help="where a .pt2 will run, such as cuda (default: cpu)")
    add("--trust", action="append", default=[], metavar="PACKAGE",
        help="a package or module of your own whose code the checkpoint may run")  # fmt: skip
    return parser
