"""Shows the API reference the names that Python would find."""

from typing import Any

import griffe


class FunctionsOverModules(griffe.Extension):
    """`ops.knn` is the function that its package imports, not the module of the same name."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name, module in pkg.modules.items():
            if module.is_alias:
                continue
            self.on_package(pkg=module)
            if name in (pkg.exports or ()) and name in module.members:
                pkg.members[name] = module.members[name]
                pkg.members[name].parent = pkg
