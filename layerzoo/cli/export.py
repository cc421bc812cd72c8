"""`layerzoo export`: writes a checkpoint's model in a form that runs without its code."""

import argparse

from layerzoo.inference.export import export_checkpoint


def run(options: argparse.Namespace) -> int:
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
