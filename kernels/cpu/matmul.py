"""Renders a matrix product: a tile of results stays in registers while a packed panel streams by.

A task is one panel of columns for one block of rows. The left operand is read in place, with any
strides or from tables of offsets. At the edges, columns are masked and the last row is repeated.
"""

from typing import Any

from stillframe.ir.sizes import Size, example, product
from stillframe.ir.types import INDEX
from stillframe.kernels.cpu.builder import Module, Value
from stillframe.kernels.cpu.kernel import Kernel
from stillframe.kernels.cpu.threads import thread_count
from stillframe.kernels.loops import Product, Region

_DEPTH = 512  # of a panel, which then fits the level 2 cache with room to spare
_COMPACT, _UNCACHED = 64_000, 1_000_000  # bytes
_AHEAD = 16  # rows
_TALLEST, _SHORTEST = 512, 32  # rows in a block
_TOLERABLE_WASTE = 0.05  # of all vectors, beyond the last column


def _ceil_div(size: Any, by: int) -> Any:
    return (size + by - 1) / by if isinstance(size, Value) else (size + by - 1) // by


class Matmul:
    def __init__(self, module: Module, step: Product, in_parts: bool = False) -> None:
        (self.a, self.b), (self.c,) = step.operands, step.results
        *batch, m, n = self.c.shape
        depth, self.dtype, self.offsets = self.b.shape[-2], self.c.buffer.dtype, step.offsets
        self.lanes = module.target.vector_bytes // self.dtype.itemsize
        needed = _ceil_div(max(example(n), 1), self.lanes)
        vectors = _even_share(needed, module.target.registers // 8)
        panels = _ceil_div(needed, vectors)
        # Rather than waste much of the last panel, this many are one vector narrower.
        narrow = panels * vectors - needed
        if not isinstance(n, int) or narrow <= _TOLERABLE_WASTE * needed:
            narrow = 0
        self.is_even = n == (panels * vectors - narrow) * self.lanes
        threads = 1 if in_parts else thread_count()
        # Loops share out rows too, so a tall product finds its rows on the core that made them.
        is_tall = example(m) >= 2 * example(n)
        blocks = _blocks(example(m), example(product(batch)) * (1 if is_tall else panels), threads)
        work = m * depth * max(1, vectors * self.lanes // blocks // 2)
        self.kernel = code = Kernel(module, product(batch) * panels * blocks, work, in_parts)

        self.m, self.n, self.depth = code.size(m), code.size(n), code.size(depth)
        self.depth_or_one = depth if isinstance(depth, int) else code.larger(self.depth, 1)
        # Packing pays once the panel is read often, or if its rows would crowd into one cache set.
        apart = example(self.b.strides[-2]) * self.dtype.itemsize
        is_compact = apart * example(depth) <= _COMPACT and apart % 2048 != 0
        self.packs = self.b.strides[-1] != 1 or not (
            is_compact or example(m) <= self._tile_rows(vectors)
        )
        self.panel = code.private(self.dtype, self.packs * _DEPTH * vectors * self.lanes)
        with code.loop(*code.bounds) as task:
            panel, task = task % panels, task / panels
            block, task = task % blocks, task / blocks
            self.batch: list[Value] = []
            for size in reversed(batch):
                self.batch.insert(0, task % code.size(size))
                task = task / code.size(size)
            wide = panels - narrow
            with code.when(panel < wide):
                self._task(vectors, block, blocks, panel * vectors, panels)
            if narrow:
                with code.when(panel >= wide):
                    self._task(vectors - 1, block, blocks, panel * (vectors - 1) + wide, panels)

    def _tile_rows(self, vectors: int) -> int:
        spare = self.kernel.module.target.registers - 2 - vectors
        return _even_share(self.c.shape[-2], min(8, spare // vectors))

    def _task(self, vectors: int, block: Value, blocks: int, left: Value, panels: int) -> None:
        """`left` counts vectors. A size that has outgrown its example has further panels."""
        code = self.kernel
        self.rows, self.columns = self._tile_rows(vectors), vectors * self.lanes
        height = _ceil_div(self.m, blocks * self.rows) * self.rows
        top = self.top = block * height
        if self.offsets:
            self.sums = code.private(self.dtype, (height + self.lanes) * self.columns)
        bottom = code.smaller(top + height, self.m)
        step = self.n if isinstance(self.n, int) else panels * self.columns
        with code.loop(left * self.lanes, self.n, step) as column:
            self._panel_product(top, bottom, column)
            if self.offsets:
                self._store_transposed(bottom, column)

    def _at(self, region: Region, row: Any, column: Any) -> Value:
        code = self.kernel
        position = code.size(region.offset)
        for index, stride in zip([*self.batch, row, column], region.strides):
            position = position + index * code.size(stride)
        return code.address(region.buffer, position)

    def _in_panel(self, k: Any, column: Any) -> Value:
        return self.kernel.offset(self.panel, k * self.columns + column, self.dtype)

    def _panel_product(self, top: Value, bottom: Value, column: Value) -> None:
        code = self.kernel
        self.masks = [
            None if self.is_even else code.first_lanes(self.n - column - start, self.lanes)
            for start in range(0, self.columns, self.lanes)
        ]
        with code.loop(0, self.depth_or_one, _DEPTH) as first:
            count = code.smaller(self.depth - first, _DEPTH)
            if self.packs and self.b.strides[-2] == 1:
                self._pack_transposed(first, count, column)
            elif self.packs:
                self._pack(first, count, column)
            with code.loop(top, bottom, self.rows) as row:
                self._tile(row, column, first, count)

    def _look_ahead(self, k: Value, column: Value) -> None:
        """A panel takes a few lines from each page of a large matrix. No processor expects that."""
        size = example(product(self.b.shape[-2:])) * self.dtype.itemsize
        if size > _UNCACHED and self.b.strides[-1] == 1:
            for start in range(0, self.columns, self.lanes):
                self.kernel.prefetch(self._at(self.b, k + _AHEAD, column + start))

    def _pack(self, first: Value, count: Value, column: Value) -> None:
        code = self.kernel
        with code.loop(0, count) as k:
            self._look_ahead(first + k, column)
            for start, mask in zip(range(0, self.columns, self.lanes), self.masks):
                spread = 0 if self.b.strides[-1] == 1 else code.counting(self.lanes)
                source = self._at(self.b, first + k, column + start + spread)
                code.store(
                    code.load(source, self.dtype, self.lanes, mask), self._in_panel(k, start)
                )

    def _pack_transposed(self, first: Value, count: Value, column: Value) -> None:
        """Columns are contiguous, as in `x @ w.T`."""
        code, lanes = self.kernel, self.lanes
        even = isinstance(self.depth, int) and self.depth % lanes == 0
        with code.loop(0, self.columns, lanes) as start, code.loop(0, count, lanes) as k:
            mask = None if even else code.first_lanes(count - k, lanes)
            block = []
            for lane in range(lanes):
                source = self._at(
                    self.b, first + k, code.smaller(column + start + lane, self.n - 1)
                )
                block.append(code.load(source, self.dtype, lanes, mask))
            for lane, vector in enumerate(_turn(block)):
                code.store(vector, self._in_panel(k + lane, start))

    def _in_sums(self, row: Value, column: Any) -> Value:
        return self.kernel.offset(self.sums, (row - self.top) * self.columns + column, self.dtype)

    def _store_transposed(self, bottom: Value, column: Value) -> None:
        code, lanes = self.kernel, self.lanes
        with code.loop(0, self.columns, lanes) as start, code.loop(self.top, bottom, lanes) as row:
            mask = code.first_lanes(bottom - row, lanes)
            block = [
                code.load(self._in_sums(row + lane, start), self.dtype, lanes)
                for lane in range(lanes)
            ]
            for lane, vector in enumerate(_turn(block)):
                with code.when(column + start + lane < self.n):
                    code.store(vector, self._at(self.c, row, column + start + lane), mask)

    def _in_left(self, axis: int, index: Value) -> Any:
        """How far a row, or a column, of the left operand is from the first."""
        if self.offsets:
            return self.kernel.load(self.kernel.address(self.offsets[axis], index), INDEX)
        return index * self.kernel.size(self.a.strides[axis - 2])

    def _tile(self, top: Value, column: Value, first: Value, count: Value) -> None:
        code, starts = self.kernel, range(0, self.columns, self.lanes)
        even = isinstance(self.m, int) and self.m % self.rows == 0
        rows = [top + r if even else code.smaller(top + r, self.m - 1) for r in range(self.rows)]
        zero = code.const(0, self.dtype)
        tile = [[code.variable(zero, self.lanes) for _ in starts] for _ in rows]

        def cells() -> Any:
            for row, sums in zip(rows, tile):
                place = self._in_sums(row, 0) if self.offsets else self._at(self.c, row, column)
                for start, mask, total in zip(starts, self.masks, sums):
                    yield (
                        total,
                        code.offset(place, start, self.dtype),
                        None if self.offsets else mask,
                    )

        if not isinstance(self.depth, int) or self.depth > _DEPTH:
            with code.when(first > 0):
                for total, place, mask in cells():
                    total.set(code.load(place, self.dtype, self.lanes, mask))
        corner = self._at(self.a, 0, 0)
        lefts = [code.offset(corner, self._in_left(0, row), self.dtype) for row in rows]
        with code.loop(0, count) as k:
            if not self.packs:
                self._look_ahead(first + k, column)
            rights = [
                code.load(self._in_panel(k, at), self.dtype, self.lanes)
                if self.packs
                else code.load(
                    self._at(self.b, first + k, column + at), self.dtype, self.lanes, mask
                )
                for at, mask in zip(starts, self.masks)
            ]
            along = self._in_left(1, first + k)
            for left, sums in zip(lefts, tile):
                factor = code.load(code.offset(left, along, self.dtype), self.dtype)
                factor = code.splat(factor, self.lanes)
                for right, total in zip(rights, sums):
                    total.set(code.intrinsic("fmuladd", factor, right, total.get()))
        for total, place, mask in cells():
            code.store(total.get(), place, mask)


def _turn(block: list[Value]) -> list[Value]:
    """Transpose a square of vectors in registers."""
    code, lanes = block[0].code, len(block)
    low = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [pick + lanes // 2 for pick in low]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(block[: lanes // 2], block[lanes // 2 :])
        block = [code.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
    return block


def _even_share(total: Size, most: int) -> int:
    """A piece of at most `most` that cuts `total` with the least waste in the fewest pieces."""
    share: int = _ceil_div(total, _ceil_div(total, most)) if isinstance(total, int) else most
    return share


def _blocks(rows: int, panels: int, threads: int) -> int:
    """How many to cut the rows into. Each packs its panels again, but no thread should be idle."""
    blocks = max(1, rows // _TALLEST)
    while (
        panels * blocks % threads and panels * blocks < 8 * threads and rows // blocks > _SHORTEST
    ):
        blocks += 1
    return blocks
