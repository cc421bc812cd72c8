"""Programs set spconv's tuning switches here. They have no effect."""

SPCONV_USE_DIRECT_TABLE = True
