"""A scan of any size, taken in chunk by chunk and handed out tile by tile.

Each chunk is thinned by itself to *records*, one for each voxel, which go on the shelf sorted by
block. A tile reads its blocks from every chunk and thins them once more. All tiles share one grid
and see a margin around them, so a point's inputs don't depend on the tile that it falls in.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerzoo import io
from layerzoo.data.scenes import grid, terrain, tiling
from layerzoo.data.scenes.chunks import Standing, feature_table, require_field
from layerzoo.data.scenes.classes import whole_codes
from layerzoo.data.scenes.grid import BLOCK_BITS, BLOCK_CELLS, CROP_CELLS, Plan, pack, unpack
from layerzoo.data.scenes.memory import free_bytes, on_host
from layerzoo.data.scenes.scene import AXES_WITH_UP_LAST, Layout, Scene
from layerzoo.data.scenes.shelf import Shelf, Stored
from layerzoo.data.scenes.tiling import Rectangle
from layerzoo.errors import UserError
from layerzoo.ops import knn, reduce_segments

Columns = dict[str, Tensor]
"""Records: `points` in the file's axes, `values` of the features, and whether they are `seen`.
With labels, a voxel has a record for each code in it, with the `codes` and `counts` of points."""

Span = tuple[int, int, int]
"""The number of a chunk, and where a run of its records starts and stops."""

_SAMPLE_POINTS = 4096


@dataclass(frozen=True)
class Chunk:
    size: int
    record_count: int
    columns: dict[str, Stored]
    record_of_point: Stored  # -1 for a point without a position
    blocks: Stored  # (2, B + 1): the sorted keys of its blocks, and the offsets of their records
    area: Rectangle | None


@dataclass(frozen=True)
class Tile:
    """The records in and around `core`, in host memory. `spans` are those of the core."""

    core: Rectangle
    columns: Columns
    spans: list[Span]


class Scan:
    """Reads all of `clouds`, which are even chunks. With a `label_field`, for training.

    Attributes:
        cores: one rectangle for each tile, in the order in which the file reaches them.
        sample: features of points from all over the scan, (n, C).
    """

    def __init__(
        self,
        clouds: Iterable[io.PointCloud],
        layout: Layout,
        shelf: Shelf,
        device: torch.device,
        label_field: str | None = None,
    ) -> None:
        self.layout, self.shelf, self._device = layout, shelf, device
        self._label_field, self._axes = label_field, AXES_WITH_UP_LAST[layout.up_axis]
        self.size = self.withheld = self.without_echo = 0
        self._voxel_origin: Tensor | None = None
        self._cell_origin: Tensor | None = None
        self._bounds = torch.empty(0, 3, dtype=torch.float64)
        self._extent = torch.empty(0, 2, dtype=torch.int64)
        self._blocks = _Blocks()
        self._samples = [np.empty((0, len(layout.features)), np.float32)]
        self.chunks = [self._take(number, cloud) for number, cloud in enumerate(clouds)]
        self.sample = np.concatenate(self._samples)
        most = min(tiling.TILE_POINTS, free_bytes(device) / tiling.BYTES_A_POINT)
        # A single chunk has been on the device already, and stays whole.
        most = most if len(self.chunks) > 1 else tiling.TILE_POINTS
        self.cores = self._blocks.cores(most) if len(self._extent) else []
        if self.cores and layout.heights:
            keys, lowest = self._blocks.seen()
            ground = terrain.block_ground(
                keys.to(device), lowest.to(device), layout.crop_size, layout.version >= 2
            )
            self._ground = keys.to(device), ground

    def tile(self, core: Rectangle, margin: int = tiling.MARGIN) -> Tile:
        spans = self._spans(core.grown(margin))
        columns = {
            name: self.shelf.gather((self.chunks[n].columns[name], a, b) for n, a, b in spans)
            for name in self.chunks[spans[0][0]].columns
        }
        return Tile(core, {k: torch.from_numpy(v) for k, v in columns.items()}, self._spans(core))

    def scene(self, tile: Tile) -> tuple[Scene, Tensor, Tensor] | None:
        """The scene, the record of each of its points, and the mask of the core's records.

        A withheld record gets the nearest voxel. None if the tile has no other records.
        """
        layout, device = self.layout, self._device
        points, seen = tile.columns["points"].to(device), tile.columns["seen"].to(device)
        rows = seen.nonzero()[:, 0]
        if len(rows) == 0:
            return None
        cells = self._cells(points)
        kept, place = self._thin(points if len(rows) == len(points) else points[rows])
        keys, order = pack(cells)[rows[kept]].sort(stable=True)
        voxel_of_record = torch.full_like(seen, -1, dtype=torch.int64)
        voxel_of_record[rows] = _inverse(order)[place]
        rows, inside = rows[kept[order]], tile.core.holds(cells >> BLOCK_BITS)
        del cells, kept, place, order
        voxels = points.index_select(0, rows)
        if len(hidden := (inside & ~seen).nonzero()[:, 0]):
            voxel_of_record[hidden] = knn(points[hidden][None], voxels[None], 1).index.flatten()
        del points

        voxels = voxels if layout.up_axis == "z" else voxels[:, self._axes]
        features = tile.columns["values"].to(device).index_select(0, rows)
        if layout.heights:
            z = voxels[:, 2].contiguous()
            heights = terrain.ground_heights(z, keys, *self._ground, layout.crop_size)
            if steps := layout.height_steps:
                climbed = terrain.stepped_heights(voxels, heights, steps, layout.crop_size)
                features = torch.cat([features, climbed], dim=1)
            features = torch.cat([features, heights], dim=1)
        plan = Plan(keys, self._extent.to(device))
        scene = Scene(voxels, features, plan, voxel_of_record[inside], len(self.cores) == 1)
        return scene, rows, inside

    def points_in_a_crop(self) -> float:
        """How many records the crop around a typical one holds."""
        counts = self._blocks.counts.sort().values
        return 4.0 * int(counts[torch.searchsorted(counts.cumsum(0), counts.sum() // 2)])

    def occupied_blocks(self) -> int:
        return len(self._blocks.keys)

    def crops(self) -> int:
        """How many squares cover the scan."""
        return len(Plan(pack(unpack(self._blocks.keys) * BLOCK_CELLS), self._extent).cover())

    def _take(self, number: int, cloud: io.PointCloud) -> Chunk:
        standing, values = Standing.of(cloud), feature_table(cloud, self.layout.features)
        self.size += len(cloud)
        self.without_echo += standing.without_echo
        self.withheld += int(np.count_nonzero(standing.placed & ~standing.seen))
        step = max(1, len(cloud) // _SAMPLE_POINTS)
        self._samples.append(values[::step][standing.seen[::step]])

        arrays = {"points": cloud.points, "values": values, "seen": standing.seen}
        if self._label_field:
            codes = require_field(cloud, self._label_field)
            arrays["codes"] = whole_codes(codes, self._label_field, self.size - len(cloud))
        used = standing.seen if self._label_field else standing.placed
        record_of_point = np.full(len(cloud), -1, np.int32)
        if not used.any():
            nothing = np.zeros((2, 1), np.int64)
            return Chunk(len(cloud), 0, {}, self.shelf.put(record_of_point), nothing, None)
        rows = slice(None) if used.all() else used
        columns = {
            name: torch.from_numpy(np.require(array[rows], None, ("C", "W"))).to(self._device)
            for name, array in arrays.items()
        }
        columns, place = self._records(columns)

        cells = self._cells(columns["points"])
        keys, order = pack(cells >> BLOCK_BITS).sort(stable=True)
        columns = {name: column.index_select(0, order) for name, column in columns.items()}
        record_of_point[rows] = on_host(_inverse(order)[place].int())
        keys, _, offsets = grid.run_offsets(keys)
        seen = columns["seen"]
        z = torch.where(seen, columns["points"][:, self._axes[2]], torch.inf)
        lowest, keys, offsets = reduce_segments(z, offsets, "min").cpu(), keys.cpu(), offsets.cpu()
        self._blocks.add(keys, offsets.diff(), lowest, number)
        if standing.seen.any():
            self._extent = _widened(self._extent, cells[order[seen]])
        return Chunk(
            len(cloud),
            len(order),
            {name: self.shelf.put(on_host(column)) for name, column in columns.items()},
            self.shelf.put(record_of_point),
            self.shelf.put(np.stack([np.append(keys.numpy(), 0), offsets.numpy()])),
            tiling.around(unpack(keys)),
        )

    def _records(self, columns: Columns) -> tuple[Columns, Tensor]:
        """A chunk's records, and the record of each of its points."""
        points, seen, layout = columns["points"], columns["seen"], self.layout
        self._bounds = _widened(self._bounds, points)
        grid.require_reach(self._bounds[:, self._axes[:2]], layout.crop_size / CROP_CELLS)
        if layout.voxel_size:
            grid.require_reach(self._bounds, layout.voxel_size)

        ordinary, hidden = seen.nonzero()[:, 0], (~seen).nonzero()[:, 0]
        shown = points[ordinary] if len(hidden) else points
        if self._voxel_origin is None:
            self._voxel_origin = (shown if len(shown) else points).amin(dim=0)
        kept, place = self._thin(shown)
        if self._cell_origin is None:
            self._cell_origin = (shown[kept] if len(shown) else points).amin(dim=0)

        if "codes" in columns:
            codes, code_of_point = columns["codes"].unique(return_inverse=True)
            rows, record = grid.first_rows(place * len(codes) + code_of_point)
            rows, order = rows.sort()  # so that a voxel's first record is that of its first point
            records = {name: column[rows] for name, column in columns.items()}
            records |= {"points": points[kept[place[rows]]], "counts": record.bincount()[order]}
            return records, _inverse(order)[record]
        record = torch.empty_like(seen, dtype=torch.int64)
        record[ordinary] = place
        record[hidden] = len(kept) + torch.arange(len(hidden), device=self._device)
        rows = torch.cat([ordinary[kept], hidden])
        return {name: column.index_select(0, rows) for name, column in columns.items()}, record

    def _thin(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if self.layout.voxel_size is None or len(points) == 0:
            rows = torch.arange(len(points), device=points.device)
            return rows, rows
        assert self._voxel_origin is not None
        return grid.thin(points, self._voxel_origin, self.layout.voxel_size)

    def _cells(self, points: Tensor) -> Tensor:
        assert self._cell_origin is not None
        axes, size = self._axes[1::-1], self.layout.crop_size / CROP_CELLS
        return grid.cell_numbers(points[:, axes], self._cell_origin[axes], size)

    def _spans(self, area: Rectangle) -> list[Span]:
        ranges, spans = area.key_ranges(unpack(self._blocks.keys)).numpy(), []
        for number, chunk in enumerate(self.chunks):
            if chunk.area is not None and area.meets(chunk.area):
                keys, offsets = self.shelf.get(chunk.blocks)
                found = offsets[keys[:-1].searchsorted(ranges)].tolist()
                spans += [(number, start, stop) for start, stop in found if start < stop]
        return spans


class _Blocks:
    """Of each occupied block: its records, its lowest seen point, and the first chunk in it."""

    def __init__(self) -> None:
        self.keys = self.counts = self._first = torch.empty(0, dtype=torch.int64)
        self._lowest = torch.empty(0, dtype=torch.float64)

    def add(self, keys: Tensor, counts: Tensor, lowest: Tensor, chunk: int) -> None:
        self.keys, place = torch.cat([self.keys, keys]).unique(return_inverse=True)

        def merged(old: Tensor, new: Tensor, reduce: str) -> Tensor:
            result, values = old.new_empty(len(self.keys)), torch.cat([old, new])
            return result.scatter_reduce_(0, place, values, reduce, include_self=False)

        self.counts = merged(self.counts, counts, "sum")
        self._lowest = merged(self._lowest, lowest, "amin")
        self._first = merged(self._first, torch.full_like(keys, chunk), "amin")

    def seen(self) -> tuple[Tensor, Tensor]:
        seen = self._lowest.isfinite()
        return self.keys[seen], self._lowest[seen]

    def cores(self, most: float) -> list[Rectangle]:
        blocks = unpack(self.keys)
        cores = tiling.divide(blocks, self.counts, most)
        return sorted(cores, key=lambda core: int(self._first[core.holds(blocks)].min()))


def require_points(scan: Scan) -> None:
    """Refuse a scan that has points, but none that a model could see."""
    if scan.size and not scan.cores:
        others = " that aren't withheld or at (0, 0, 0)" * bool(scan.withheld or scan.without_echo)
        raise UserError(f"it has no points with finite coordinates{others}")


def _inverse(order: Tensor) -> Tensor:
    rows = torch.arange(len(order), device=order.device)
    return torch.empty_like(order).index_copy_(0, order, rows)


def _widened(bounds: Tensor, values: Tensor) -> Tensor:
    """The lowest and the highest row among `bounds` and `values`, on the host."""
    ends = torch.cat([bounds, torch.stack([values.amin(dim=0), values.amax(dim=0)]).cpu()])
    return torch.stack([ends.amin(dim=0), ends.amax(dim=0)])
