"""Joins loops over one shape, so that a value passes from one to the next in registers."""

from collections import defaultdict
from collections.abc import Sequence

from stillframe.kernels.loops import Barrier, Buffer, Loop, Repeat, Step

_LARGEST = 400  # expressions in one loop; beyond this, registers spill and LLVM slows down


def fuse(steps: Sequence[Step], keep: set[Buffer]) -> list[Step]:
    """Buffers in `keep` are results. Others lose their memory if only their own loop reads them."""
    order: dict[Step, int] = {}
    writer: dict[Buffer, Step] = {}
    readers: defaultdict[Buffer, set[Step]] = defaultdict(set)
    sizes: dict[Loop, int] = {}  # of the loops that others may join
    overwritten: dict[Buffer, int] = {}  # where a step would like to change it in place
    barrier = -1  # the last step that later ones rely on, for a symbol or a check

    def joins(producer: Loop, consumer: Loop) -> bool:
        if producer not in sizes or producer.shape != consumer.shape:
            return False
        made = {store.place.buffer: store.place for store in producer.stores}
        in_step = all(made.get(load.buffer, load) == load for load in consumer.loads())
        return in_step and sizes[producer] + sizes[consumer] <= _LARGEST

    def absorb(kept: Loop, gone: Loop, first: bool) -> None:
        for buffer in gone.reads():
            readers[buffer].discard(gone)
            readers[buffer].add(kept)
        writer.update(dict.fromkeys(gone.writes(), kept))
        kept.stores = gone.stores + kept.stores if first else kept.stores + gone.stores
        sizes[kept] += sizes.pop(gone)
        del order[gone]

    for position, step in enumerate(steps):
        order[step] = position
        producers = sorted({writer[b] for b in step.reads() if b in writer}, key=order.__getitem__)
        for buffer in step.reads():
            readers[buffer].add(step)
        writer.update(dict.fromkeys(step.writes(), step))
        overwritten.update((seed.base.buffer, position) for seed in step.seeds)
        if isinstance(step, Barrier | Repeat) or step.may_fail():
            barrier = position
        if not isinstance(step, Loop) or step.fold or step.partial or barrier == position:
            continue
        sizes[step] = sum(1 for _ in step.expressions())
        # A producer that nothing else reads yet can move down here.
        for producer in reversed(producers):
            alone = all(readers[buffer] <= {producer, step} for buffer in producer.writes())
            intact = all(overwritten.get(b, -1) < order[producer] for b in producer.reads())
            if isinstance(producer, Loop) and alone and intact and joins(producer, step):
                absorb(step, producer, first=True)
        # And this loop can move up to the last step that it depends on.
        needed = {writer[buffer] for buffer in step.reads() if buffer in writer} - {step}
        latest = max(needed, key=order.__getitem__, default=None)
        if isinstance(latest, Loop) and order[latest] > barrier and joins(latest, step):
            absorb(latest, step, first=False)

    for loop in sizes:
        loop.stores = [
            store._replace(private=readers[buffer] <= {loop} and buffer not in keep)
            for store in loop.stores
            for buffer in [store.place.buffer]
        ]
    return list(order)
