"""Turns the wheel into a binary one when `layerzoo build --wheel` hands it libraries."""

import os
import platform
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if folder := os.environ.get("LAYERZOO_WHEEL_LIBRARIES"):
            build_data["force_include"][folder] = "layerzoo/prebuilt"
            build_data["pure_python"] = False
            # The libraries use neither Python's ABI nor a single torch release's.
            build_data["tag"] = f"py3-none-linux_{platform.machine()}"
