"""Running CMake with the tools of this environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def with_own_tools():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def skip_unless_cmake_finds_libtorch(folder):
    """Tried on a project with nothing of ours in it, so that no fault of ours is skipped."""
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(bare CXX)\nfind_package(Torch REQUIRED)\n"
    )
    prefix = f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"
    command = ["cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", prefix]
    tried = subprocess.run(command, env=with_own_tools(), capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"a LibTorch with CUDA needs a toolkit that CMake finds:\n{tried.stderr}")
