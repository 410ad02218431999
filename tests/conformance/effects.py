"""Programs about stale guards, the order of effects and graph breaks, in the manner of `cases`."""

import abc
import collections
import contextlib
import contextvars
import enum
import functools
import gc
import io
import itertools
import random
import sys
import threading
import traceback
import types
import warnings
import weakref

import numpy as np

import stillframe as sf
from tests.conformance.cases import attempt

X = np.arange(3.0)


@sf.not_to_static
def pause(value=None):
    return value


def after_each(g, *changes):
    """The results of `g(X)`, at first and after each change."""
    out = [attempt(g, X)]
    for change in changes:
        change()
        out.append(attempt(g, X))
    return out


def setting(*args):
    return functools.partial(setattr, *args)


class Box:
    def __init__(self, **fields):
        self.__dict__.update(fields)


# Guards


def case_class_and_bases_reassigned(jit):
    class A:
        def k(self):
            return 1

    class B:
        def k(self):
            return 2

    class C(A):
        pass

    class D(A):
        def k(self):
            return 4

    obj = C()
    return after_each(
        jit(lambda x: (x * obj.k(), isinstance(obj, B))),
        setting(C, "__bases__", (B,)),
        setting(obj, "__class__", D),
        setting(obj, "k", lambda: 5),
    )


def case_base_replaced_under_isinstance(jit):
    A, B = type("A", (), {}), type("B", (), {})
    C = type("C", (A,), {})
    obj = C()
    return after_each(jit(lambda x: x + isinstance(obj, B)), setting(C, "__bases__", (B,)))


def case_hooks_added_to_a_class(jit):
    class Plain:
        pass

    obj, log = Plain(), []
    obj.k = 1

    def f(x):
        obj.seen = 1
        return x * obj.k + getattr(obj, "extra", 0) + bool(obj)

    out = after_each(
        jit(f),
        setting(Plain, "__getattr__", lambda self, name: 10),
        setting(Plain, "__len__", lambda self: 0),
        setting(Plain, "k", property(lambda self: 7)),
        setting(Plain, "__setattr__", lambda self, name, value: log.append(name)),
    )
    return out, log


def case_cached_property_is_computed_on_time(jit):
    class Data(Box):
        @functools.cached_property
        def total(self):
            return self.values.sum()

    def f(data):
        data.values += 1
        return data.total * 2

    g, warm = jit(f), Data(values=X.copy())
    return [g(data) for data in (warm, warm, Data(values=X.copy()))]


def case_virtual_subclass_registered(jit):
    class Marker(abc.ABC):  # noqa: B024
        pass

    obj = Box()
    return after_each(jit(lambda x: x + isinstance(obj, Marker)), lambda: Marker.register(Box))


def case_module_attribute_patched(jit):
    module = types.ModuleType("settings")
    module.activate, module.k = np.tanh, 1
    return after_each(
        jit(lambda x: module.activate(x) * module.k),
        setting(module, "activate", np.exp),
        setting(module, "k", 2.5),
        lambda: delattr(module, "k"),
    )


def case_nested_containers_changed(jit):
    config = {"layers": [{"k": 1}], "skip": set(), "pair": ([1], 2)}

    def f(x):
        for at, layer in enumerate(config["layers"]):
            if at not in config["skip"]:
                x = x * layer["k"] + sum(config["pair"][0])
        return x

    return after_each(
        jit(f),
        lambda: config["layers"].append({"k": 3}),
        lambda: config["layers"][0].update(k=True),
        lambda: config["skip"].add(1),
        lambda: config["pair"][0].append(4),
        config["layers"].reverse,
    )


def case_partial_and_bound_method_changed(jit):
    box = Box(op=functools.partial(np.clip, a_min=0, a_max=1), get={"k": 1}.get)
    return after_each(
        jit(lambda x: box.op(x) * box.get("k", 9)),
        lambda: box.op.keywords.update(a_max=1.5),
        setting(box, "get", {"k": 2}.get),
        setting(box, "get", {"k": 3}.pop),
        lambda: None,
    )


def case_builtin_function_swapped_for_method(jit):
    box = Box(op=[5, 6].__getitem__)
    return after_each(
        jit(lambda x: x * box.op(-1)), setting(box, "op", abs), setting(box, "op", [7].pop)
    )


def case_method_swapped_for_builtin_function(jit):
    box = Box(op=[5, 6, -1].count)
    return after_each(jit(lambda x: x * box.op(-1)), setting(box, "op", float))


def case_enum_member_state_changed(jit):
    class Mode(enum.Enum):
        A = 1

    Mode.A.k = 1
    return after_each(jit(lambda x: x * Mode.A.k), setting(Mode.A, "k", 2))


def case_equal_keys_of_different_types(jit):
    def f(x, table, key):
        table[key] = x + 1
        return [type(k).__name__ for k in table]

    g = jit(f)
    return [g(X, {old: 0}, new) for old in (1, 1.0, True) for new in (1, True, 2.0)]


def case_containers_alias_each_other(jit):
    def lists(x, a, b):
        a.append(x + 1)
        return len(b)

    def dicts(x, a, b):
        a["k"] = x + 1
        return b["k"]

    def objects(x, a, b):
        a.k = x + 1
        return b.k

    out = []
    for f, make in ((lists, list), (dicts, lambda: {"k": 0}), (objects, lambda: Box(k=0))):
        g, shared = jit(f), make()
        out += [g(X, make(), make()), g(X, shared, shared), g(X, make(), make())]
    return out


def case_instance_dict_is_also_an_argument(jit):
    def f(x, obj, table):
        table["k"] = 5
        return x * obj.k

    g, a, b = jit(f), Box(k=1), Box(k=1)
    return g(X, a, {"k": 1}), g(X, b, vars(b)), g(X, a, {"k": 1})


def case_instances_share_one_dict(jit):
    def f(x, a, b):
        a.k = 5
        return x * b.k

    g, a, b = jit(f), Box(k=1), Box(k=1)
    first = g(X, Box(k=1), Box(k=1))
    b.__dict__ = a.__dict__
    return first, g(X, a, b)


def case_closures_share_a_cell_or_not(jit):
    def make():
        k = 1

        def bump():
            nonlocal k
            k += 1

        return bump, lambda: k

    def f(x, bump, get):
        bump()
        return x * get()

    g = jit(f)
    return g(X, make()[0], make()[1]), g(X, *make()), g(X, make()[0], make()[1])


def case_changing_keys_and_indices(jit):
    def f(x, table, items, write, read):
        table[write] = x + 1
        items[write] = read
        return table.get(read), items[read], read in table

    g = jit(f)
    pairs = [(0, 1), (1, 0), (2, 1), (1, 1), (2, 2), (0, -1), (0, 5)]
    return [attempt(g, X, {0: 7}, [4, 5, 6], *pair) for pair in pairs]


def case_changing_numbers_change_type_or_fail(jit):
    def f(x, a, b):
        return x * (a**b), a // b, a / b, min(a, b)

    g = jit(f)
    pairs = [
        (2, 2),
        (3, 3),
        (4, 1),
        (2, -1),
        (2, 0),
        (2, 70),
        (-8.0, 2.0),
        (-7.0, 3.0),
        (-8.0, 0.5),
    ]
    return [attempt(g, X, *pair) for pair in pairs]


def case_subclasses_of_numbers_and_strings(jit):
    class Odd(int):
        def __add__(self, other):
            return 100

    class Loud(str):
        def upper(self):
            return "!"

    g = jit(lambda x, n, s: (x * (n + 1), s.upper(), x * n))
    return g(X, 1, "a"), g(X, Odd(1), Loud("a")), g(X, Odd(2), "a")


def case_context_and_thread_local_state(jit):
    variable, local = contextvars.ContextVar("k", default=1), threading.local()
    local.k = 1
    return after_each(
        jit(lambda x: x * variable.get() + local.k), lambda: variable.set(3), setting(local, "k", 4)
    )


def case_default_argument_accumulates(jit):
    def f(x, seen=[]):  # noqa: B006
        seen.append(x.sum())
        return x * len(seen) + sum(seen)

    g = jit(f)
    return [g(X) for _ in range(4)]


def case_sentinel_identity(jit):
    unset, small = object(), (1, 2)

    def f(x, a, b):
        return x + (a is unset) + 2 * (a is b) + 4 * (b is small) + 8 * (a is True)

    g, other = jit(f), tuple(range(1, 3))
    pairs = [(unset, small), (object(), other), (small, small), (other, small), (True, 1), (1, 1)]
    return [g(X, *pair) for pair in pairs]


def case_nan_in_containers(jit):
    nan = float("nan")
    g = jit(lambda x, a, items: (x + (a in items), [a] == items, a in {nan: 1}))
    return g(X, nan, [nan]), g(X, nan, [float("nan")]), g(X, float("nan"), [nan])


# Effects


def whole_writes_keep_their_order(jit):
    def f(x, table, obj):
        table["b"] = 1
        del table["a"]
        table["a"] = x + 1
        table["b"] = 2
        obj.q, obj.p = 1, 2
        del obj.q
        obj.q = table

    g, table, obj = jit(f), {"a": 0}, Box()
    g(X, table, obj)
    return table, list(vars(obj)), obj.q is table


def whole_escaping_objects_keep_their_identity(jit):
    store = []

    def f(x):
        items = [x + 1]
        box = Box(items=items)
        box.me = box
        store.append(items)
        items.append(box)
        return box, (items, items)

    g = jit(f)
    (box, (a, b)), (other, _) = g(X), g(X)
    return box.me is box, a is b is store[0] is box.items, a[1] is box, other is box, a[0]


def whole_snapshots_do_not_see_later_writes(jit):
    def f(x, items, table):
        new = [x + 1]
        items.extend(new)
        table.update({"n": len(new)})
        before, keys, old = items[:], table.keys(), dict(table)
        new.append(0)
        items.clear()
        table["late"] = x * 2
        return before, list(keys), old

    items, table = [1], {}
    return jit(f)(X, items, table), items, table


def whole_container_extended_by_itself(jit):
    def f(x, items, members):
        items.append(x + 1)
        items += items
        items[:1] = items
        members |= {len(items)}
        members ^= members
        return len(items)

    items, members = [0], {1}
    return jit(f)(X, items, members), items, members


def whole_swap_of_attributes(jit):
    def f(x, box):
        box.a, box.b = box.b, box.a + x
        box.a += 1

    g, box = jit(f), Box(a=np.zeros(3), b=np.ones(3))
    first = box.b
    g(X, box), g(X, box)
    return box.a, box.b, first


def case_partly_failed_changes(jit):
    def source(x):
        yield x + 1
        raise KeyError

    def pairs(x):
        return (("k", v) for v in source(x))

    def f(x, items, table, members):
        with contextlib.suppress(KeyError):
            items.extend(source(x))
        with contextlib.suppress(KeyError):
            table.update(pairs(x))
        with contextlib.suppress(KeyError):
            members.update(len(v) for v in source(x))
        return len(items), len(table), len(members)

    args = [], {}, set()
    return jit(f)(X, *args), args


def case_extend_sees_its_own_progress(jit):
    def f(x, seen):
        seen.extend(k for k in (1, 2, 1, 3, 2) if k not in seen)
        table = {}
        table.update((k, len(table)) for k in "abc")
        return x * len(seen), seen, table

    return jit(f)(X, [])


def case_weak_references(jit):
    box = Box(target=Box(k=2))
    ref = weakref.ref(box.target)
    g = jit(lambda x: x * (ref().k if ref() else -1))
    return after_each(g, lambda: (delattr(box, "target"), gc.collect(0)))


def case_random_streams_interleave(jit):
    def f(x, rng):
        a = x + random.random() + np.random.rand(3)
        rng.normal(size=2)
        return a * rng.integers(9) + np.random.randn(), random.choice([1, 2, 3])

    random.seed(1)
    np.random.seed(2)
    g, rng = jit(f), np.random.default_rng(3)
    return [g(X, rng) for _ in range(3)], random.random(), np.random.rand(), rng.random()


def case_prints_and_warnings_keep_their_order(jit):
    def f(x, items):
        items.append(1)
        print(items, f"{x.sum():.2f}", end="|")
        x += 1
        warnings.warn("careful", stacklevel=1)
        with contextlib.redirect_stdout(io.StringIO()) as inner:
            print(x)
        sys.stdout.write(inner.getvalue())

    g = jit(f)
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        warnings.catch_warnings(record=True) as w,
    ):
        warnings.simplefilter("always")
        g(X.copy(), []), g(X + 1, [0])
    return out.getvalue(), [(str(each.message), each.lineno) for each in w]


# Breaks


def case_break_changes_what_was_read(jit):
    box, k = Box(v=1, items=[1]), 1

    @sf.not_to_static
    def meddle(local, array):
        nonlocal k
        box.v, k = box.v + 1, k * 2
        local.append(box.v)
        array[0] = -1

    def f(x):
        local, y = [], x * box.v * k
        view = y[:2]
        meddle(local, y)
        return view * box.v * k, local

    g = jit(f)
    return g(X), g(X), g(X)


def case_breaks_in_handlers(jit):
    def f(x):
        try:
            try:
                x = pause(x + 1)
                raise KeyError("first")
            except KeyError:
                x = pause(x * 2)
                seen = pause(sys.exc_info)()[0]
                raise ValueError("second")  # noqa: B904
            finally:
                x = pause(x - 3)
        except ValueError as error:
            pause()
            return x, seen, repr(error.__context__), error.__traceback__.tb_lineno

    g = jit(f)
    return g(X), g(X + 1), sys.exc_info()


def case_reraise_after_a_break_keeps_the_traceback(jit):
    def fail():
        raise KeyError("k")

    def f(x):
        try:
            x += 1
            fail()
        except KeyError:
            pause(x)
            raise

    x = X.copy()
    try:
        jit(f)(x)
    except KeyError as error:
        return x, traceback.extract_tb(error.__traceback__)[-1].name, error.__context__


def case_called_while_handling(jit):
    def f(x):
        try:
            raise KeyError("inner")
        except KeyError as error:
            context = repr(error.__context__)
        return x + 1, context, sys.exc_info()[0], repr(sys.exception())

    def again(x):
        x += 1
        raise

    g = jit(f)
    out = [g(X)]
    try:
        raise ValueError("outer")
    except ValueError:
        out += [g(X), attempt(jit(again), X.copy())]
    return out, g(X)


def case_breaks_in_special_methods(jit):
    class Lazy:
        def __init__(self, v):
            self.v = pause(v + 1)

        def __add__(self, other):
            return pause(self.v) + other

        def __enter__(self):
            return pause(self.v * 2)

        def __exit__(self, *details):
            self.v = pause(self.v - 1)
            return True

        @property
        def half(self):
            return pause(self.v) / 2

    def f(x):
        lazy = Lazy(x)
        with lazy as y:
            y = y + lazy.half + (lazy + 1)
            pause(None).missing()
        return y, lazy.v, sorted([2, 1], key=pause)

    g = jit(f)
    return g(X), g(X + 1)


def case_breaks_in_loops_over_many_iterables(jit):
    def f(x, table):
        queue = collections.deque([1, 2])
        for at, (key, k) in enumerate(zip(table, reversed(queue))):
            for step in range(at + 1):
                x = pause(x + table[key] * k) + step
        for key, value in table.items():
            table[key] = pause(value) + 1
        else:
            x = -x
        while queue:
            x = x + pause(queue.pop())
        return x, [pause(v) * 2 for v in x], table

    g = jit(f)
    return g(X, {"a": 1, "b": 2}), g(X, {"b": 3})


def case_list_iterator_across_a_break(jit):
    def f(x, items):
        stream, spent = iter(items), iter(items)
        x = x + next(stream) + sum(spent)
        items.insert(0, 9)
        pause()
        items.append(7)
        return x, list(stream), list(spent)

    return jit(f)(X, [1, 2])


def case_iterator_outlives_a_shrinking_list(jit):
    def f(x):
        items = [1, 2, 3]
        stream = iter(items)
        x = x + next(stream) + next(stream)
        items.clear()
        pause()
        items.extend([4, 5, 6])
        return x, list(stream)

    return jit(f)(X)


def case_frame_is_inspected(jit):
    def f(x, k):
        y = x + k
        names = sorted(locals())
        return eval("y * k"), names

    g = jit(f)
    return g(X, 1), g(X, 2)


def case_recursion_with_breaks(jit):
    @jit
    def f(x, n):
        return x if n == 0 else f(pause(x + 1), n - 1) * 2

    return f(X, 3), f(X, 5)


def case_compiled_generator_and_coroutine(jit):
    def steps(x):
        sent = yield x + 1
        yield x * sent

    async def later(x):
        return x + 2

    stream = jit(steps)(X)
    try:
        jit(later)(X).send(None)
    except StopIteration as stop:
        return next(stream), stream.send(3), stop.value


def case_function_attributes_and_code_identity(jit):
    def helper(x):
        helper.calls += 1
        return x * helper.calls

    helper.calls = 0
    return after_each(jit(lambda x: helper(helper(x))), lambda: None, setting(helper, "calls", 0.5))


def case_globals_written_through_the_module(jit):
    module = types.ModuleType("state")
    exec("k = 1\ndef get():\n    return k\ndef put(v):\n    global k\n    k = v", vars(module))

    def f(x):
        module.k += 1
        x = x * module.get()
        module.put(module.k * 2)
        return x + module.k

    g = jit(f)
    return g(X), g(X), g(X), module.k


def case_class_attribute_written_through_a_base(jit):
    class Base:
        k = 1

    class Child(Base):
        pass

    def f(x, a, b):
        type(a).k += 1
        return x * b.k

    g = jit(f)
    return g(X, Base(), Child()), g(X, Child(), Base()), g(X, Base(), Child()), Base.k, Child.k


def case_changing_keys_may_collide(jit):
    def f(x, table, a, b):
        table[a] = 1
        table[b] = 2
        del table[a]
        return x + len(table)

    g, out = jit(f), []
    for a, b in ("ab", "cd", "ef", "gg", "hi"):
        table = {}
        out.append((g(X, table, a, b), table))
    return out


def case_ordered_dict_order_is_guarded(jit):
    table = collections.OrderedDict(a=1, b=2)
    return after_each(
        jit(lambda x: [x * v for v in table.values()] + list(table.copy())),
        lambda: table.move_to_end("a"),
        lambda: table.move_to_end("a", last=False),
    )


def case_defaultdict_read_inserts(jit):
    table = collections.defaultdict(int)
    out = after_each(
        jit(lambda x: x + table["k"] + len(table)),
        table.clear,
        lambda: (table.clear(), setattr(table, "default_factory", lambda: 5)),
        lambda: (table.clear(), setattr(table, "default_factory", None)),
    )
    return out, dict(table)


def case_property_and_slot_replaced(jit):
    class Slotted:
        __slots__ = ("k",)

        @property
        def twice(self):
            return self.k * 2

    obj = Slotted()
    return after_each(
        jit(lambda x: x * obj.twice),
        setting(obj, "k", 1),
        setting(Slotted, "twice", property(lambda self: -self.k)),
        setting(Slotted, "k", 7),
        setting(Slotted, "twice", staticmethod(3)),
    )


def case_numpy_function_patched(jit):
    g, original = jit(lambda x: np.tanh(x)), np.tanh
    try:
        return after_each(g, setting(np, "tanh", lambda x: x + 1))
    finally:
        np.tanh = original


def case_arguments_are_returned_as_they_are(jit):
    def f(x, pair, text, big, *rest, **named):
        named["seen"] = len(pair) + len(text) + big
        return x + 1, pair, text, big, named

    g, out = jit(f), []
    for _ in range(3):
        args, named = (tuple([X, 1]), "a b" * len(out), int("1" * 20)), {"k": 1}  # noqa: C409
        result = g(X, *args, **named)
        out.append(([a is b for a, b in zip(args, result[1:])], named, result[4]))
    return out


def case_constant_containers_are_fresh(jit):
    def f(x):
        return x + 1, [1, 2, 3], {"k": []}, {1, 2, 3}, "a,b".split(","), bytearray(2)

    g = jit(f)
    _, items, table, members, words, buffer = g(X)
    items.clear(), table["k"].append(1), members.clear(), words.clear(), buffer.clear()
    return g(X)


def case_exception_object_is_reused(jit):
    error = KeyError("kept")

    def f(x):
        try:
            x += 1
            raise error
        except KeyError as caught:
            return x, caught is error, caught.__traceback__ is not None

    g = jit(f)
    return g(X.copy()), g(X.copy())


def case_caught_exception_escapes(jit):
    def f(x, errors):
        for k in (0, 1):
            try:
                x = x + 1 // k
            except ZeroDivisionError as error:
                errors.append(error)
        return x

    g, errors = jit(f), []
    return g(X, errors), g(X, errors), [(repr(e), e.__traceback__.tb_lineno) for e in errors]


def case_context_of_an_error_thrown_into_a_generator(jit):
    @contextlib.contextmanager
    def translate():
        try:
            yield
        except KeyError:
            raise ValueError("translated")  # noqa: B904

    def f(x):
        try:
            with translate():
                raise KeyError("k")
        except ValueError as error:
            return x + 1, repr(error.__context__), repr(error.__context__.__context__)

    return jit(f)(X)


def case_locks_and_clocks(jit):
    lock, ticks = threading.Lock(), itertools.count()

    def f(x):
        with lock:
            return x + next(ticks), lock.locked()

    g = jit(f)
    return g(X), g(X), lock.locked()


def case_stop_iteration_inside_builtins(jit):
    def first(items):
        return next(iter(items))

    def f(x):
        taken = list(map(first, [[x], [], [x]]))
        return x + len(taken), sum(1 for _ in filter(first, [[1], []])), list(zip(map(first, [[]])))

    return jit(f)(X)
