"""The build and its cache, in real processes, on a library small enough to compile in a moment."""

import os
import shutil
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch

from layerzoo import native
from layerzoo.cli import build as build_command
from layerzoo.cli import doctor
from layerzoo.native import build, loader, prebuilt, sources, targets, toolchain
from layerzoo.native.errors import Unavailable

LOAD = """
import pathlib, sys
from layerzoo.native import load, sources
sources.CSRC = pathlib.Path(sys.argv[1])
assert load("tiny", "cpu")
"""


@pytest.fixture
def csrc(tmp_path, monkeypatch):
    folder = tmp_path / "c src"
    for name, text in {
        "tiny/bind.cpp": '#include "shared/twice.h"\nint four() { return twice(2); }',
        "tiny/cuda.cu": "not part of the CPU library",
        "shared/twice.h": "int twice(int);",
        "shared/cpu.cpp": "int twice(int x) { return 2 * x; }",
        "unrelated/cpu.cpp": "not part of this library",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    monkeypatch.setattr(sources, "CSRC", folder)
    monkeypatch.setattr(loader, "_is_native", {})
    monkeypatch.setattr(loader, "_warned", set())
    monkeypatch.setenv("LAYERZOO_CACHE", str(tmp_path / "my $cache"))
    monkeypatch.delenv("LAYERZOO_PREBUILT", raising=False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    toolchain.find_cxx.cache_clear()
    yield folder
    toolchain.find_cxx.cache_clear()


def lose_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    toolchain.find_cxx.cache_clear()


def build_tiny():
    return build.build([loader.locate("tiny", "cpu")])[0]


def test_builds_once_and_again_when_a_source_changes(csrc, capsys):
    first = build_tiny()
    assert build_tiny() == first
    assert capsys.readouterr().err.count("building tiny") == 1
    (csrc / "unrelated/cpu.cpp").write_text("changed")
    assert build_tiny() == first
    (csrc / "shared/twice.h").write_text("int twice(int value);\n")
    assert build_tiny() != first


def test_a_killed_build_blocks_nobody(csrc, tmp_path, monkeypatch):
    hold, started = tmp_path / "hold", tmp_path / "started"
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) touch {started}; '
        f"while [ -e {hold} ]; do sleep 0.1; done;; esac\n"
        f'exec {shutil.which("c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    command = [sys.executable, "-c", LOAD, str(csrc)]

    hold.touch()
    victim = subprocess.Popen(command, start_new_session=True)
    while not started.exists():
        assert victim.poll() is None
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.wait()
    hold.unlink()

    racers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(8)]
    messages = "".join(racer.communicate(timeout=300)[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0] * 8, messages
    assert messages.count("building tiny") == 1
    assert len(list((build.cache_folder() / "libraries").iterdir())) == 1


def test_a_failing_compiler_is_an_error_even_in_auto_mode(csrc, monkeypatch):
    monkeypatch.setenv("LAYERZOO_BACKEND", "auto")
    (csrc / "shared/cpu.cpp").write_text("int twice(int x) { return oops; }\n")
    with pytest.raises(native.BuildError, match=r"(?s)shared/cpu\.cpp.*oops.*layerzoo doctor"):
        native.load("tiny", "cpu")


def test_no_compiler_means_the_reference_after_one_warning(csrc, monkeypatch):
    lose_compiler(monkeypatch)
    with pytest.raises(Unavailable, match="no-such-compiler"):
        native.load("tiny", "cpu")
    monkeypatch.setenv("LAYERZOO_BACKEND", "auto")
    shutil.copytree(csrc / "tiny", csrc / "second")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not native.load("tiny", "cpu")
        assert not native.load("second", "cpu")
    assert ["correct or unset CXX" in str(warning.message) for warning in caught] == [True]
    assert native.backend("cpu") == "reference"


def test_prebuilt_libraries_need_no_compiler_and_no_cache(csrc, tmp_path, monkeypatch):
    assert build_command.main(["--device", "cpu", "--out", str(tmp_path / "out")]) == 0
    assert len(list((tmp_path / "out").iterdir())) == len(targets.CPU_LEVELS)
    lose_compiler(monkeypatch)
    monkeypatch.setenv("LAYERZOO_PREBUILT", str(tmp_path / "out"))
    monkeypatch.setenv("LAYERZOO_CACHE", str(tmp_path / "unused"))
    assert native.load("tiny", "cpu")
    assert not (tmp_path / "unused").exists()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert prebuilt.find("tiny", "cpu").stem.endswith("baseline")

    (csrc / "shared/twice.h").write_text("// newer\n")
    with pytest.raises(Unavailable, match="no prebuilt cpu library matches this version"):
        loader.locate("tiny", "cpu")


@pytest.mark.parametrize(
    ("gpu", "driver", "fits"), [(86, 13, True), (120, 13, True), (75, 13, False), (86, 12, False)]
)
def test_prebuilt_cuda_must_fit_the_gpu_and_driver(csrc, tmp_path, monkeypatch, gpu, driver, fits):
    prefix = prebuilt.portable_prefix("tiny", sources.units_of("tiny", "cuda"))
    (tmp_path / f"{prefix}{targets.CudaTarget(13, (80, 90), 90).tag}.so").touch()
    monkeypatch.setenv("LAYERZOO_PREBUILT", str(tmp_path))
    monkeypatch.setattr(prebuilt, "device_architectures", lambda: [gpu])
    monkeypatch.setattr(prebuilt, "driver_release", lambda: driver)
    assert (prebuilt.find("tiny", "cuda") is not None) == fits


@pytest.mark.parametrize(
    ("listed", "tag"),
    [
        ("9.0", "cuda13-sm90"),
        ("7.0 7.5;8.0, 9.0a+PTX", "cuda13-sm75-sm80-sm90-ptx90"),
        ("sm_80", "cuda13-sm80"),
        ("12.0", "cuda13-ptx90"),
    ],
)
def test_architecture_lists(listed, tag):
    target = targets.cuda_target(13, [75, 80, 90], listed)
    assert target.tag == tag
    assert targets.CudaTarget.from_tag(tag) == target


def test_bad_settings_are_named(csrc, tmp_path, monkeypatch, capsys):
    with pytest.raises(native.BuildError, match="can't read the GPU architecture 'Hopper'"):
        targets.cuda_target(13, [90], "Hopper")
    with pytest.raises(Unavailable, match="sm_75 or newer, not sm_70"):
        targets.cuda_target(13, [90], "7.0")
    assert build_command.main(["tinny", "--device", "cpu"]) == 2
    assert "no native library 'tinny'; choose from tiny" in capsys.readouterr().err
    monkeypatch.setenv("LAYERZOO_CACHE", str(csrc / "tiny/bind.cpp"))
    with pytest.raises(native.BuildError, match="set LAYERZOO_CACHE to a writable folder"):
        native.load("tiny", "cpu")
    monkeypatch.setenv("LAYERZOO_PREBUILT", str(tmp_path / "absent"))
    with pytest.raises(native.BuildError, match=r"LAYERZOO_PREBUILT names .* not a folder"):
        native.load("tiny", "cpu")
    monkeypatch.setenv("LAYERZOO_BACKEND", "fast")
    with pytest.raises(native.BuildError, match="must be one of auto, native, reference"):
        native.load("tiny", "cpu")


def test_doctor_passes_here(capsys):
    assert doctor.main([]) == 0
    assert capsys.readouterr().out.count("self-test passed") == 1 + torch.cuda.device_count()


def test_doctor_names_the_fix(csrc, monkeypatch, capsys):
    lose_compiler(monkeypatch)
    assert doctor.main([]) == 1
    assert "backend reference, which is slow: CXX names" in capsys.readouterr().out
