"""Point-cloud files in and out."""

from layerzoo.io.cloud import FileFormatError, PointCloud
from layerzoo.io.formats import can_read, can_write, check_field, read, write

__all__ = ["FileFormatError", "PointCloud", "can_read", "can_write", "check_field", "read", "write"]
