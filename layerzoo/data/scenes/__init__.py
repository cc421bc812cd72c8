"""Labelled scans of any size, for per-point segmentation."""

from layerzoo.data.scenes.source import load_scenes

__all__ = ["load_scenes"]
