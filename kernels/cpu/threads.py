"""How many threads native code may use."""

import os

MOST_THREADS = 256
SCRATCH_BYTES = 3 << 20  # of each: room for the rows of a band, and for a product on them


def thread_count() -> int:
    setting = os.environ.get("STILLFRAME_NUM_THREADS", "")
    if not setting:
        usable = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return min(usable or 1, MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        raise ValueError(f"STILLFRAME_NUM_THREADS must be from 1 to 256, not {setting!r}")
    return int(setting)
