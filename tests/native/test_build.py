"""The build and its cache, in real processes, on a library small enough to compile in a moment."""

import shutil
import subprocess
import sys
import warnings

import pytest
import torch

from layerzoo import __version__, cli, native
from layerzoo.native import build, loader, prebuilt, sources, targets, toolchain
from layerzoo.native.errors import Unavailable

# Forks, since a process of its own for each would spend its time importing torch.
LOAD = """
import multiprocessing, pathlib, sys
from layerzoo.native import load, sources
sources.CSRC = pathlib.Path(sys.argv[1])
fork = multiprocessing.get_context("fork")
racers = [fork.Process(target=load, args=("tiny", "cpu")) for _ in range(8)]
for racer in racers:
    racer.start()
for racer in racers:
    racer.join()
assert [racer.exitcode for racer in racers] == [0] * 8
"""

END_BUILDS = """
import multiprocessing, os, pathlib, resource, signal, sys, time
from layerzoo.cli import main
from layerzoo.native import sources
sources.CSRC, started = map(pathlib.Path, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGINT, signal.default_int_handler)

def runs(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False

def wait_for(condition, failure):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.02)

for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGKILL"):
    started.write_text("")
    number = getattr(signal, name)
    if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup
        signal.signal(number, signal.SIG_DFL)
    command = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(main(["build", "--device", "cpu"]))
    )
    command.start()
    wait_for(started.read_text, "no compiler started")
    os.kill(command.pid, number)
    command.join()
    assert command.exitcode in (-number, 128 + number), (name, command.exitcode)
    wait_for(lambda: not any(map(runs, started.read_text().split())), f"compilers outlive {name}")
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


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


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


@pytest.mark.slow
def test_a_signal_ends_the_compilers_and_the_build_blocks_nobody(csrc, tmp_path, monkeypatch):
    hold, started = tmp_path / "hold", tmp_path / "started"
    compiler = script(
        tmp_path / "compiler",
        f'case "$*" in *" -c "*) echo $$ >> {started}; '
        f"while [ -e {hold} ]; do sleep 0.1; done;; esac\n"
        f'exec {shutil.which("c++")} "$@"',
    )
    monkeypatch.setenv("CXX", str(compiler))

    def run(code):
        command = [sys.executable, "-c", code, csrc, started]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stderr

    hold.touch()
    try:
        run(END_BUILDS)
    finally:
        hold.unlink()
    assert run(LOAD).count("building tiny") == 1
    assert len(list((build.cache_folder() / "libraries").iterdir())) == 1
    assert not [path for path in (build.cache_folder() / "work").iterdir() if path.is_dir()]


def test_former_names_of_libraries_work(csrc, monkeypatch, capsys):
    monkeypatch.setitem(sources.RENAMED, "small", "tiny")
    assert cli.main(["build", "small", "tiny", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.startswith("1 libraries")
    assert native.load("small", "cpu")


def test_every_released_library_can_still_be_named():
    released = """batch_norm chamfer channel_sum cross_entropy edge_list farthest_point_sample
        feature_knn gather knn neighbor_fill neighbor_filter quadratic_loss reduce scatter
        sinkhorn"""
    assert set(map(sources.current_name, released.split())) <= set(sources.library_names())


def test_a_host_compiler_too_new_for_nvcc_gets_advice(csrc):
    complaint = "unsupported GNU version! gcc versions later than 12 are not supported!"
    (csrc / "shared/cpu.cpp").write_text(f"#error -- {complaint}\n")
    with pytest.raises(native.BuildError, match=r"export CXX=g\+\+-12"):
        build_tiny()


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
    assert cli.main(["build", "--device", "cpu", "--out", str(tmp_path / "out")]) == 0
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
        ("Pascal;Turing", "cuda13-sm75-ptx75"),
        ("8.0 hopper", "cuda13-sm80-sm90-ptx90"),
    ],
)
def test_architecture_lists(listed, tag):
    target = targets.cuda_target(13, [75, 80, 90], listed)
    assert target.tag == tag
    assert targets.CudaTarget.from_tag(tag) == target


@pytest.mark.parametrize(
    ("home", "pip", "driver", "outcome"),
    [
        ("12.4.131", "13.0.88", 13, "12.4.131"),
        ("13.1.80", "12.9.86", 12, "12.9.86"),
        ("11.8.89", "13.0.88", 13, "13.0.88"),
        (None, "13.0.88", 13, "13.0.88"),
        ("11.8.89", None, 13, "need CUDA 12 or newer, but .* is CUDA 11.8.89; install"),
        ("11.8.89", "13.0.88", 12, "is CUDA 13.0.88; update the driver, or set CUDA_HOME"),
        ("11.8.89", "13.0.88", 11, "runs CUDA 11 at most, and the kernels need CUDA 12"),
        (None, None, 13, "CUDA_HOME names .*, which has no bin/nvcc"),
    ],
)
def test_the_choice_of_nvcc(tmp_path, monkeypatch, home, pip, driver, outcome):
    for folder, version in (("home", home), ("nvidia/cu13", pip)):
        if version:
            script(tmp_path / folder / "bin/nvcc", f"echo V{version} compute_75")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(toolchain, "driver_release", lambda: driver)
    ours = [path for path in toolchain._nvcc_candidates() if path.is_relative_to(tmp_path)]
    monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: ours)
    if outcome in (home, pip):
        assert toolchain.find_nvcc.__wrapped__().version == outcome
    else:
        with pytest.raises(Unavailable, match=outcome):
            toolchain.find_nvcc.__wrapped__()


def test_the_version_is_printed(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"layerzoo {__version__}\n"


def test_bad_settings_are_named(csrc, tmp_path, monkeypatch, capsys):
    with pytest.raises(native.BuildError, match="can't read the GPU architecture 'H100'"):
        targets.cuda_target(13, [90], "H100")
    with pytest.raises(Unavailable, match="sm_75 or newer, not sm_70"):
        targets.cuda_target(13, [90], "7.0")
    assert cli.main(["build", "tinny", "--device", "cpu"]) == 2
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
    assert cli.main(["doctor"]) == 0
    assert capsys.readouterr().out.count("self-test passed") == 1 + torch.cuda.device_count()


def test_doctor_names_the_fix(csrc, monkeypatch, capsys):
    lose_compiler(monkeypatch)
    assert cli.main(["doctor"]) == 1
    assert "backend reference, which is slow: CXX names" in capsys.readouterr().out
