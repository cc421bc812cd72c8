"""`layerzoo build`: compiles the native libraries ahead of their first use."""

import argparse

from layerzoo.errors import UserError
from layerzoo.native import BuildError, build, plan, prebuilt, wheel


def run(options: argparse.Namespace) -> int:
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
        raise UserError(str(error)) from error
    targets = ", ".join(dict.fromkeys(recipe.target.tag for recipe in recipes))
    print(f"{len(recipes)} libraries for {targets} are in {place}")
    return 0
