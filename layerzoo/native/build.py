"""Runs recipes with ninja, into a cache that survives kills and races.

A build works in a folder of its own and publishes each finished file by rename. Locks are the
operating system's, so they go when their process does.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from layerzoo.native.errors import BuildError
from layerzoo.native.recipe import STUB, STUB_SOURCE, Recipe
from layerzoo.native.toolchain import advice_on, find_cxx, find_ninja

# Runs its arguments, and sends them SIGTERM when stdin closes, as it does however this process
# ends. ninja passes that signal on to its compilers. A library can't install signal handlers.
_END_WITH_STDIN = 'exec 3<&0; { read -r _ <&3; kill 0; } & exec "$@"'
# Within this session where Python can: Linux shares the CPU by session, whatever `nice` says.
_OWN_PROCESS_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)


def cache_folder() -> Path:
    if chosen := os.environ.get("LAYERZOO_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerzoo"


def cached_path(recipe: Recipe) -> Path:
    return cache_folder() / "libraries" / recipe.file_name


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"can't load {path}: {error}. Delete it to have it built again."
        ) from error


def build(recipes: Sequence[Recipe]) -> list[Path]:
    """Returns each recipe's library in the cache, building those that aren't there."""
    cache = cache_folder()
    paths = list(map(cached_path, recipes))

    def missing() -> dict[Path, Recipe]:
        return {
            path: recipe for path, recipe in zip(paths, recipes, strict=True) if not path.exists()
        }

    try:
        if not missing():
            return paths
        for name in ("libraries", "objects", "locks", "work"):
            (cache / name).mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            for path in sorted(missing()):  # one order for everyone, so no deadlock
                locks.enter_context(FileLock(cache / "locks" / f"{path.stem}.lock"))
            if still_missing := list(missing().values()):
                _compile_and_link(still_missing, cache)
    except OSError as error:
        raise BuildError(
            f"can't build in {cache} ({error.strerror or error}); "
            "set LAYERZOO_CACHE to a writable folder with free space"
        ) from error
    return paths


def _compile_and_link(recipes: list[Recipe], cache: Path) -> None:
    names = ", ".join(dict.fromkeys(recipe.library for recipe in recipes))
    targets = ", ".join(dict.fromkeys(recipe.target.tag for recipe in recipes))
    ninja = find_ninja()
    print(f"layerzoo: building {names} for {targets}, once", file=sys.stderr, flush=True)
    with _work_folder(cache / "work") as work:
        _lay_out(recipes, work, cache / "objects")
        try:
            status, output = _run_ninja(ninja, work)
        finally:  # What a failed or interrupted build has finished is kept too.
            for pattern, folder in (("*.o", "objects"), ("*.so", "libraries")):
                for path in (work / "done").glob(pattern):
                    _publish(path, cache / folder / path.name)
    if status:
        raise BuildError(f"building {names} for {targets} failed:\n{output}\n{advice_on(output)}")
    sys.stderr.write(output)


def _run_ninja(ninja: str, work: Path) -> tuple[int, str]:
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    with (work / "log").open("w+", errors="replace") as log:
        process = subprocess.Popen(
            ["sh", "-c", _END_WITH_STDIN, "sh", ninja, "--quiet", "-j", jobs],
            cwd=work,
            env=os.environ | {"TMPDIR": str(work)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            **_OWN_PROCESS_GROUP,
        )
        try:
            process.wait()
        finally:
            process.communicate()  # closes its stdin, and waits
        log.seek(0)
        return process.returncode, log.read()


def _publish(source: Path, destination: Path) -> None:
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(destination)


def _lay_out(recipes: list[Recipe], work: Path, objects: Path) -> None:
    """Writes the ninja file, and the very sources that were hashed, in case csrc changes."""
    (work / "done").mkdir()
    (work / "stub.cpp").write_text(STUB_SOURCE)
    stub = (*find_cxx().command, "-shared", "-fPIC", f"-Wl,-soname,{STUB}", "stub.cpp")
    steps: dict[str, tuple[Sequence[str], Sequence[str]]] = {STUB: (stub, [])}
    for recipe in recipes:
        inputs = []
        for compilation in recipe.compilations:
            if (cached := objects / compilation.file_name).exists():
                inputs.append(str(cached))
                continue
            for name, text in compilation.unit.files.items():
                (work / name).parent.mkdir(parents=True, exist_ok=True)
                (work / name).write_bytes(text)
            inputs.append(f"done/{compilation.file_name}")
            steps[inputs[-1]] = ((*compilation.command, "-c", compilation.unit.path), [])
        link = (*recipe.linker, *inputs, *recipe.link_flags)
        steps[f"done/{recipe.file_name}"] = (
            link,
            [name for name in [*inputs, STUB] if name in steps],
        )

    lines = ["rule run", "  command = $run -o $out.part && mv $out.part $out"]
    for output, (command, needs) in steps.items():
        lines.append(f"build {output}: run {' '.join(needs)}")
        lines.append(f"  run = {shlex.join(command).replace('$', '$$')}")
    (work / "build.ninja").write_text("\n".join(lines) + "\n")


@contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    """A fresh folder, locked while in use. Unlocked ones were left by killed builds, and go."""

    def remove(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.with_suffix(".lock").unlink(missing_ok=True)

    for folder in [path for path in parent.iterdir() if path.is_dir()]:
        with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
            remove(folder)
    work = parent / uuid.uuid4().hex
    with FileLock(work.with_suffix(".lock")):
        try:
            work.mkdir()
            yield work
        finally:
            remove(work)
