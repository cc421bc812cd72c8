"""Writes that leave either the old file or the new one."""

import contextlib
import errno
import os
from pathlib import Path

from layerzoo.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def unwritable(path: Path, error: OSError) -> UserError:
    if error.errno in DISK_FULL:
        fix = "Free some space, or move the run folder to another disk."
    else:
        fix = "Check the folder's permissions, or choose another output_dir."
    return UserError(f"Can't write {path}: {error.strerror}. {fix}")
