"""Text files as editors and spreadsheets save them."""

from pathlib import Path
from typing import TextIO

from layerzoo.errors import UserError

# None of these adds or drops a byte-order mark, so that text is written back as it was read.
_ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")
_SAMPLE_BYTES = 1 << 20
KEEP_BYTES = "surrogateescape"


def encoding_of(path: Path) -> str:
    """Raises UnicodeError for a file that is no text."""
    import chardet

    with path.open("rb") as stream:
        # chardet takes DOS's closing Ctrl-Z for binary, and a last accent for cut-off UTF-8.
        sample = stream.read(_SAMPLE_BYTES).replace(b"\x1a", b" ") * 2
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError("binary data where text was expected")
    return found["encoding"]


def open_text(path: Path) -> TextIO:
    """Keeps the line endings, a byte-order mark and bytes that the encoding lacks."""
    return path.open(encoding=encoding_of(path), errors=KEEP_BYTES, newline="")


def read_text(path: Path, *, allows_zeros: bool = False) -> str:
    """A small file's text, with lines ending in a newline. A zero byte usually means no text."""
    return text_and_encoding(path, "replace", allows_zeros=allows_zeros)[0].removeprefix("\ufeff")


def text_and_encoding(path: Path, errors: str, *, allows_zeros: bool = False) -> tuple[str, str]:
    """As `read_text`, for writing the text back: a byte-order mark stays."""
    try:
        encoding = encoding_of(path)
        text = path.read_text(encoding, errors)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError:
        text = None
    if text is None or ("\0" in text and not allows_zeros):
        raise UserError(f"{path} is not a text file in a known encoding. Save it as UTF-8.")
    return text, encoding
