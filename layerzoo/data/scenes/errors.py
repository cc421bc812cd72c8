"""Names the file in errors that code further down raises about a cloud."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerzoo import io
from layerzoo.errors import UserError


@contextmanager
def about_file(path: Path) -> Iterator[None]:
    """Puts a file's name before what is wrong with it."""
    try:
        yield
    except io.FileFormatError:
        raise
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
