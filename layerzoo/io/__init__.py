"""Point-cloud files in and out."""

from layerzoo.io.cloud import FileFormatError, PointCloud
from layerzoo.io.copying import CopyPlan, plan_copy
from layerzoo.io.formats import (
    FileInfo,
    can_read,
    can_write,
    check_field,
    describe,
    read,
    read_chunks,
    write,
)

__all__ = [
    "CopyPlan",
    "FileFormatError",
    "FileInfo",
    "PointCloud",
    "can_read",
    "can_write",
    "check_field",
    "describe",
    "plan_copy",
    "read",
    "read_chunks",
    "write",
]
