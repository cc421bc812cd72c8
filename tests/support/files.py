"""Helpers for tests that read and write point-cloud files."""

from itertools import pairwise

import numpy as np
import pytest

from layerzoo import io


def read_bytes(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return io.read(path)


def read_refusal(folder, name, content):
    """The message with which the content is refused, less the file's name that it starts with."""
    with pytest.raises(io.FileFormatError) as caught:
        read_bytes(folder, name, content)
    assert str(caught.value).startswith(f"{folder / name}: ")
    return str(caught.value).removeprefix(f"{folder / name}: ")


def assert_same_cloud(actual, expected, atol=0.0):
    assert actual.points.dtype == np.float64
    np.testing.assert_allclose(actual.points, expected.points, rtol=0, atol=atol)
    assert actual.fields.keys() == expected.fields.keys()
    for name, values in expected.fields.items():
        np.testing.assert_array_equal(actual.fields[name], values, err_msg=name)
    np.testing.assert_array_equal(actual.faces, expected.faces)


def in_pieces(values, rng):
    """Cuts equally long arrays at random places, as chunks for a copy."""
    count = len(next(iter(values.values())))
    cuts = [0, *np.sort(rng.integers(count + 1, size=3)), count]
    return [{name: v[a:b] for name, v in values.items()} for a, b in pairwise(cuts)]
