"""Loads and runs mutated programs: `python -m tests.programs.fuzzing FOLDER SEED COUNT`.

Exits with 1 after a crash, a slow or unclean load, or results on which the back ends disagree.
Each such file stays in FOLDER.
"""

import collections
import copy
import json
import os
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

from stillframe.ir.op import OPS
from stillframe.programs import container, load_program, save_program
from tests.programs.models import CASES

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    4,
    5,
    -5,
    64,
    1000,
    2**31,
    2**40,
    2**61,
    2**62,
    2**63 - 1,
    -(2**63),
    2**64,
]
ODD = [None, True, "", "real", 1.5, [], {}, [[]], {"float": "nan"}, {"list": []}]
WORDS = ["bool", "int8", "int64", "uint64", "float16", "float32", "float64", "complex128", "object"]
FORMULAS = ["min", "max", "wrap", "floordiv"]
OUTCOMES = ["ran", "failed cleanly", "not compiled", "wrong"]


def places(value):
    """Each (container, key) in a description."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(rng, description):
    found = list(places(description))
    numbers = [(owner, key) for owner, key in found if type(owner[key]) is int]
    # Operand numbers and symbols outnumber the sizes in attributes, which matter the most.
    sizes = [
        (inner, at)
        for owner, key in found
        if key in ("to", "span", "hop", "type", "count") and isinstance(owner[key], list)
        for inner, at in places(owner[key])
        if type(inner[at]) is int or (isinstance(inner[at], dict) and "size" in inner[at])
    ] or numbers
    symbolic = [owner for owner, key in found if key == "size" and isinstance(owner[key], list)]
    roll = rng.random()
    owner, key = rng.choice(numbers if roll < 0.3 else sizes if roll < 0.65 else found)
    old = owner[key]
    if roll < 0.5 and type(old) is int:
        owner[key] = rng.choice([old + 1, old - 1, -old, old * 2, rng.choice(NUMBERS)])
    elif roll < 0.65:
        owner[key] = copy.deepcopy(rng.choice(symbolic or NUMBERS))
    elif roll < 0.8:
        owner, key = rng.choice([(o, k) for o, k in found if isinstance(o[k], str)])
        kinds = (words for words in (FORMULAS, WORDS) if owner[key] in words)
        owner[key] = rng.choice(next(kinds, sorted(OPS)))
    elif roll < 0.87:  # a check that is gone
        nodes = [o[k] for o, k in found if isinstance(o[k], list) and len(o[k]) == 3]
        for node in (each for each in nodes if each[0] in ("require", "check_index")):
            node[0], node[2] = "afresh", {"to": None}
    elif roll < 0.9:
        del owner[key]
    elif roll < 0.93:
        owner[key] = copy.deepcopy(rng.choice(ODD))
    else:
        alike = [o[k] for o, k in found if k == key and type(o[k]) is type(old)]
        owner[key] = copy.deepcopy(rng.choice(alike))


def damage(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(content), rng.choice([16, 300, 10**6])) or 1)
        digit, noise = b"%d" % rng.randrange(10), rng.randbytes(1)
        content[at : at + rng.choice([0, 1, 1, 1, 10**6])] = rng.choice([digit, noise, b""])
    return bytes(content)


def mutant(rng, path):
    if rng.random() < 0.1:
        return damage(rng, path.read_bytes())
    description, tensors = container.unpack(path)
    if rng.random() < 0.1:  # bytes again, but with the right checksum
        text = damage(rng, json.dumps(description).encode()).decode(errors="replace")
        return container.pack(text, tensors)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        mutate(rng, description)
    return container.pack(json.dumps(description), tensors)


def attempt(program, args):
    try:
        result = program(*args)
    except (TypeError, ValueError, RuntimeError, MemoryError):
        return None
    return [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]


def agree(a, b):
    if a.dtype.kind not in "biufc":
        return True
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-2, atol=1e-2, equal_nan=True)


def run(path, reference, arguments):
    try:
        program = load_program(path)
    except ValueError:
        return "not compiled"
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)  # a valid program may loop for ever
    outcome = "failed cleanly"
    for n in (1, 5, 18):
        got, expected = (attempt(each, arguments(n)) for each in (program, reference))
        if got is not None and expected is not None:
            if not all(map(agree, got, expected)):
                return "wrong"
            outcome = "ran"
    return outcome


def judge(path, arguments):
    signal.alarm(30)
    try:
        reference = load_program(path, backend="array")
    except ValueError:
        return "refused"
    child = os.fork()
    if not child:
        try:
            signal.alarm(20)
            os._exit(10 + OUTCOMES.index(run(path, reference, arguments)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == -signal.SIGVTALRM:
        return "ran long"
    return OUTCOMES[code - 10] if code >= 10 else f"crashed with {code}"


def main(folder, seed, count):
    warnings.simplefilter("ignore")
    for name, (function, arguments) in CASES.items():
        save_program(function, folder / name, *arguments(5))
    load_program(folder / "mlp")  # so that each child has LLVM ready
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    tally, fine = collections.Counter(), {"refused", "ran", "ran long", "failed cleanly"}
    for number in range(count):
        rng = random.Random(f"{seed}/{number}")
        name = rng.choice(sorted(CASES))
        path = folder / f"{name}-{seed}-{number}"
        path.write_bytes(mutant(rng, folder / name))
        outcome = judge(path, CASES[name][1])
        tally[outcome] += 1
        if outcome in fine:
            path.unlink()
        else:
            print(path, outcome, flush=True)
    print(json.dumps(tally))
    return int(not fine.issuperset(tally))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
