"""`layerzoo build`: compiles the native libraries ahead of their first use."""

import argparse
import sys
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="layerzoo build",
        description="Compile the native libraries now. By default: for this machine's CPU and "
        "GPUs, into the cache.",
    )
    parser.add_argument("libraries", nargs="*", help="which ones (default: all)")
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="write portable libraries, for another machine to load with LAYERZOO_PREBUILT=DIR",
    )
    destination.add_argument(
        "--wheel",
        type=Path,
        metavar="DIR",
        help="write a binary wheel, for every CPU level and every GPU from sm_75 on",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="build for this device alone")
    parser.add_argument(
        "--arch",
        metavar="LIST",
        help="GPU architectures, as in '8.0;9.0+PTX' (default: TORCH_CUDA_ARCH_LIST, or this "
        "machine's)",
    )
    parser.add_argument(
        "--cpu-level",
        choices=["baseline", "avx2", "avx512"],
        help="one instruction set (default: this machine's, or all of them when portable)",
    )
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)

    from layerzoo.native import BuildError, build, plan, prebuilt, wheel

    try:
        recipes = plan.recipes_for(
            options.libraries,
            device_type=options.device,
            architectures=options.arch or (wheel.ARCHITECTURES if options.wheel else None),
            cpu_level=options.cpu_level,
            portable=bool(options.out or options.wheel),
        )
        if options.wheel:
            place = wheel.build_wheel(recipes, options.wheel)
        else:
            paths = prebuilt.export(recipes, options.out) if options.out else build.build(recipes)
            place = paths[0].parent
    except (BuildError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    targets = ", ".join(dict.fromkeys(recipe.target.tag for recipe in recipes))
    print(f"{len(recipes)} libraries for {targets} are in {place}")
    return 0
