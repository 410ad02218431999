"""This process's part in an MPI job: arrays go out in buckets, and no rank waits for one that left.

mpi4py is imported on first use.
"""

import atexit
import functools
import importlib
import os
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUCKET_BYTES = 25 << 20
_LEAVING = -1  # unlike any checksum

Arrays = Sequence[NDArray[Any]]


class Job:
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.pid = mpi, os.getpid()
        self.world = mpi.COMM_WORLD.Dup()  # so that the user's own messages never meet ours
        self.rank: int = self.world.Get_rank()
        self.size: int = self.world.Get_size()
        if self.size > 1:
            sys.excepthook = functools.partial(self._abort, sys.excepthook)
            atexit.register(self._leave)

    def average(self, arrays: Arrays) -> Arrays:
        self._agree("an average", arrays)
        wide = [np.promote_types(x.dtype, np.float32) for x in arrays]  # a float16 sum overflows
        results, requests, buckets = list(arrays), [], []
        for bucket in _pack(results, wide):  # each is under way while the next is filled
            requests.append(self.world.Iallreduce(self.mpi.IN_PLACE, bucket))
            buckets.append(bucket)
        self.mpi.Request.Waitall(requests)
        with np.errstate(all="ignore"):  # this rank alone must not fail on what all have received
            for bucket in buckets:
                bucket /= self.size
            return [y.astype(x.dtype, copy=False) for x, y in zip(arrays, results)]

    def broadcast(self, arrays: Arrays, root: int) -> Arrays:
        self._agree(f"a broadcast from rank {root}", arrays)
        results = list(arrays)
        for bucket in _pack(results, [x.dtype for x in arrays]):
            self.world.Bcast(bucket.view(np.uint8), root)
        return results

    def _agree(self, action: str, arrays: Arrays) -> None:
        """MPI would hang on calls that do not match, or mix up their data."""
        if os.getpid() != self.pid:
            raise RuntimeError("a process forked from a rank is no part of the job")
        own = zlib.crc32(repr((action, [(x.dtype.str, x.shape) for x in arrays])).encode())
        intentions = self._announce(own)
        if _LEAVING in intentions:
            gone = intentions.index(_LEAVING)
            raise RuntimeError(f"rank {gone} is exiting, while rank {self.rank} waits for {action}")
        for other, intention in enumerate(intentions):
            if intention != own:
                raise RuntimeError(
                    f"rank {self.rank} waits for {action}, but rank {other} made another call, "
                    "or gave arrays of other shapes or dtypes"
                )

    def _announce(self, intention: int) -> list[int]:
        everyone = np.empty(self.size, np.int64)
        self.world.Allgather(np.array([intention], np.int64), everyone)
        return list(map(int, everyone))

    def _leave(self) -> None:
        """`sys.exit` calls no hook, so whoever still waits for this rank must be told."""
        if os.getpid() == self.pid and not self.mpi.Is_finalized():
            while set(self._announce(_LEAVING)) != {_LEAVING}:
                pass

    def _abort(self, report: Callable[..., Any], *error: Any) -> None:
        if os.getpid() != self.pid or self.mpi.Is_finalized():
            report(*error)
            return
        try:
            print(f"stillframe: rank {self.rank} failed, which ends the job", file=sys.stderr)
            report(*error)
            _flush()
        finally:
            self.mpi.COMM_WORLD.Abort(1)


@functools.cache
def current() -> Job:
    """The first call waits for every rank to make it."""
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise ImportError(
            "stillframe.distributed needs mpi4py and an MPI: pip install mpi4py mpich"
        ) from error
    return Job(mpi)


def end_job_on_early_error() -> None:
    """MPICH's launcher overlooks a rank that exits before it has started MPI, but not a signal."""
    report, pid = sys.excepthook, os.getpid()

    def hook(*error: Any) -> None:
        report(*error)
        if os.getpid() == pid and "mpi4py.MPI" not in sys.modules:
            _flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    if os.environ.get("PMI_SIZE", "1") != "1":
        sys.excepthook = hook


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # the launcher drops output that it has not forwarded yet


def _pack(arrays: list[NDArray[Any]], dtypes: Sequence[Any]) -> Iterator[NDArray[Any]]:
    """Copy the arrays into flat buckets, and put a view of its bucket in the place of each."""
    for dtype, members in _groups(arrays, dtypes):
        bucket, start = np.empty(sum(arrays[at].size for at in members), dtype), 0
        for at in members:
            view = bucket[start : start + arrays[at].size].reshape(arrays[at].shape)
            view[...] = arrays[at]
            arrays[at], start = view, start + view.size
        yield bucket


def _groups(arrays: Arrays, dtypes: Sequence[Any]) -> list[tuple[Any, list[int]]]:
    groups: list[tuple[Any, list[int]]] = []
    latest: dict[Any, list[int]] = {}
    filled: dict[Any, int] = {}
    for at, (array, dtype) in enumerate(zip(arrays, dtypes)):
        size = array.size * dtype.itemsize
        if dtype not in latest or filled[dtype] + size > BUCKET_BYTES:
            latest[dtype], filled[dtype] = [], 0
            groups.append((dtype, latest[dtype]))
        latest[dtype].append(at)
        filled[dtype] += size
    return groups
