"""Programs that cover the language and its support modules, in the manner of `cases`."""

import abc
import bisect
import collections
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import numbers
import operator
import sys
import types
import typing

import numpy as np

from tests.conformance.cases import attempt


def twice(jit, f, *args):
    g = jit(f)
    return g(np.arange(3.0), *args), g(np.full(3, 0.5), *args)


# Functions


def whole_defaults_and_annotations(jit):
    def f(x):
        def step(a: np.ndarray, /, b: float = 2.0, *, c=x, log=[]) -> np.ndarray:  # noqa: B006
            log.append(b)
            return a * b + c * len(log)

        return step(x), step(x, b=3.0), step(x, *[4.0], **{"c": 1}), step.__name__

    return twice(jit, f)


def whole_decorators_applied_inside(jit):
    def scaled(k):
        def decorate(fn):
            @functools.wraps(fn)
            def wrapper(*args, **kwargs):
                wrapper.calls += 1
                return fn(*args, **kwargs) * k

            wrapper.calls = 0
            return wrapper

        return decorate

    def f(x):
        @scaled(2)
        @scaled(3)
        def shift(v):
            """Adds one."""
            return v + 1

        return shift(shift(x)), shift.calls, shift.__name__, shift.__doc__

    return twice(jit, f)


def whole_class_as_decorator(jit):
    class Counted:
        def __init__(self, fn):
            functools.update_wrapper(self, fn)
            self.count = 0

        def __call__(self, *args):
            self.count += 1
            return self.__wrapped__(*args)

        def __get__(self, instance, owner):
            return types.MethodType(self, instance)

    class Model:
        @Counted
        def run(self, x):
            return x * 2

    model = Model()
    return twice(jit, lambda x: (model.run(x), model.run.count))


def whole_closures_returned_share_a_cell(jit):
    def f(x):
        total = x * 2

        def add(v):
            nonlocal total
            total = total + v

        return add, lambda: total

    (add, get), (_, other) = twice(jit, f)
    add(5.0)
    return get(), other()


def case_bad_calls_raise(jit):
    def target(a, /, b, *, c):
        return a + b + c

    def f(x, args, kwargs):
        try:
            return target(x + 1, *args, **kwargs)
        except TypeError as error:
            return str(error)

    g, x = jit(f), np.ones(2)
    forms = [((), {}), ((1, 2), {}), ((1,), {"b": 1}), ((), {"a": 1}), ((1,), {"c": 2})]
    return [g(x, *form) for form in forms]


def whole_comprehension_scopes(jit):
    def f(x):
        i = x + 1
        grid = [[x * i + j for j in range(i)] for i in range(3)]
        flat = {(a, b): v for a, row in enumerate(grid) for b, v in enumerate(row)}
        first, *middle, last = flat.values()
        return i, flat, first + last, middle, {**flat, 1: x}.keys() == {*flat, 1}

    return twice(jit, f)


# Generators and iterators


def whole_generator_send_and_return(jit):
    def averager(total):
        count = 1
        while (value := (yield total / count)) is not None:
            total, count = total + value, count + 1
        return count

    def outer(x):
        count = yield from averager(x)
        yield x * count

    def f(x):
        stream = outer(x)
        return next(stream), stream.send(x + 2), stream.send(x * x), next(stream), next(stream, 7)

    return twice(jit, f)


def whole_generator_close_and_throw(jit):
    log = []

    def inner(x):
        try:
            yield x + 1
        except KeyError:
            yield x + 2
        finally:
            log.append("inner")

    def outer(x):
        try:
            yield from inner(x)
        finally:
            log.append("outer")

    def f(x):
        a, b = inner(x), outer(x)
        out = [next(a), a.throw(KeyError("k")), next(b), b.throw(KeyError)]
        a.close()
        b.close()
        return out

    return twice(jit, f), log


def whole_stop_iteration_carries_the_value(jit):
    def steps(x):
        yield x
        return x * 3

    def f(x):
        stream = steps(x + 1)
        next(stream)
        try:
            next(stream)
        except StopIteration as stop:
            return stop.value

    return twice(jit, f)


def whole_iterator_classes(jit):
    class Countdown:
        def __init__(self, x, n):
            self.x, self.n = x, n

        def __iter__(self):
            return self

        def __next__(self):
            if not self.n:
                raise StopIteration
            self.n -= 1
            return self.x * self.n

    class Rows:
        def __getitem__(self, at):
            return [1.0, 2.0, 4.0][at]

        def __len__(self):
            return 3

    def relay(items):
        yield from items

    def f(x):
        a, b = Countdown(x, 2)
        rows = [x * k for k in reversed(Rows())]
        return a, b, list(relay(Countdown(x, 3))), rows, 2.0 in Rows(), max(Rows())

    return twice(jit, f)


def whole_iterator_builtins(jit):
    def f(x):
        items = [("b", x, 2), ("a", x * 2, 2), ("c", -x, 1)]
        stream = iter(items)
        head = next(stream)
        names, values, ranks = zip(*items)
        return (
            head,
            list(stream),
            min(items, key=operator.itemgetter(2))[1],
            max([], default=x),
            sorted(items, key=lambda item: (item[2], item[0])),
            sum(values, start=x),
            list(filter(None, ranks)),
            dict(enumerate(iterable=names, start=2)),
            any(r > 1 for r in ranks) and not all(n == "a" for n in names),
            list(iter([3, 2, 1].pop, 3)),
            sum([[x], [x + 1]], []),  # noqa: RUF017
        )

    return twice(jit, f)


def whole_more_itertools(jit):
    def f(x):
        terms = [x, x + 1, x * 2]
        left, right = itertools.tee(terms)
        return (
            [b - a for a, b in itertools.pairwise(terms)],
            [a * b for a, b in itertools.combinations(terms, r=2)],
            list(itertools.zip_longest(left, [1], fillvalue=x)),
            list(map(operator.mul, right, itertools.count(1))),
            [(k, sum(x * n for n in g)) for k, g in itertools.groupby([1, 3, 2], lambda n: n % 2)],
            list(itertools.chain.from_iterable(itertools.repeat(terms, times=2))),
            list(itertools.compress(terms, itertools.cycle([1, 0]))),
            list(itertools.accumulate(terms, np.maximum, initial=x * 3)),
            list(itertools.product(terms, repeat=2))[4],
        )

    return twice(jit, f)


def case_generator_raises_stop_iteration(jit):
    def broken(x):
        yield x
        next(iter(()))

    return attempt(jit(lambda x: list(broken(x + 1))), np.ones(2))


def case_containers_changed_while_iterated(jit):
    def f(x, table):
        for key in table:
            x = x + table[key]
            table[key + "!"] = 1
        return x

    def h(x, members):
        for member in members:
            members.add(member + 10)
        return x + 1

    table, members = {"a": 1, "b": 2}, {1, 2}
    return attempt(jit(f), np.ones(2), table), table, attempt(jit(h), np.ones(2), members), members


# functools, operator and math


def case_lru_cache_of_constants(jit):
    @functools.lru_cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    @functools.cache
    def window(n):
        return np.linspace(0, 1, n)

    factorial(4), window(3)
    return twice(jit, lambda x: x * factorial(4) + window(len(x)))


def case_lru_cache_filled_by_the_call(jit):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    return twice(jit, lambda x: x * fibonacci(6)), fibonacci.cache_info()


def case_lru_cache_keeps_its_statistics(jit):
    calls = []

    @functools.lru_cache(maxsize=2)
    def weight(n):
        calls.append(n)
        return n * len(calls)

    g = jit(lambda x, n: x * weight(n) + weight(1))
    out = [g(np.ones(2), n) for n in (1, 2, 2, 3, 2, 1)]
    weight.cache_clear()
    return out, g(np.ones(2), 1), calls, weight.cache_info()


def whole_cached_property(jit):
    class Data:
        def __init__(self, values):
            self.values, self.computed = values, 0

        @functools.cached_property
        def centred(self):
            self.computed += 1
            return self.values - self.values.mean()

    data = Data(np.arange(3.0))
    out = twice(jit, lambda x: data.centred * Data(x).centred + data.centred)
    return out, data.computed, data.centred


def whole_singledispatch(jit):
    @functools.singledispatch
    def scale(value, k):
        return value * k

    @scale.register(list)
    def _(value, k):
        return [scale(item, k) for item in value]

    def f(x):
        return scale([x, 2, [x + 1]], 3)

    g = jit(f)
    before = g(np.ones(2))
    scale.register(int, lambda value, k: value - k)
    return before, g(np.ones(2))


def whole_partial_returned(jit):
    def f(x):
        return functools.update_wrapper(functools.partial(np.clip, x + 1, a_min=2), f)

    return [(clip(a_max=2.5), clip.__name__) for clip in twice(jit, f)]


def whole_method_helpers(jit):
    class Mixer:
        def mix(self, x, k):
            return x * k

        double = functools.partialmethod(mix, k=2)

        @functools.singledispatchmethod
        def feed(self, value):
            return value + 1

        @feed.register(tuple)
        def _(self, value):
            return value[0] - 1

    mixer = Mixer()
    return twice(jit, lambda x: (mixer.double(x), mixer.feed(x), mixer.feed((x,))))


def whole_orderings(jit):
    @functools.total_ordering
    class Ranked:
        def __init__(self, rank, value):
            self.rank, self.value = rank, value

        def __eq__(self, other):
            return self.rank == other.rank

        def __lt__(self, other):
            return self.rank < other.rank

    def f(x):
        a, b = Ranked(2, x), Ranked(1, x + 1)
        backwards = functools.cmp_to_key(lambda p, q: q.rank - p.rank)
        return a >= b, a != b, max(a, b).value * 2, sorted([b, a], key=backwards)[0].value

    return twice(jit, f)


def whole_operator_module(jit):
    def f(x):
        box = types.SimpleNamespace(inner=types.SimpleNamespace(v=x.reshape(1, 3)), k=2)
        value, k = operator.attrgetter("inner.v", "k")(box)
        return (
            operator.methodcaller("sum", axis=0)(value) * k,
            operator.iadd(x * 1, 2),
            operator.concat([x], [k]),
            operator.countOf([1, 2, 1], 1),
            operator.indexOf("abc", "c"),
            operator.inv(k),
            operator.length_hint([x]),
        )

    return twice(jit, f)


def whole_math_of_changing_numbers(jit):
    def f(x, t):
        whole, part = divmod(t, 1)
        k = math.floor(t) + math.gcd(4, 6) + round(t, 1) + math.hypot(t, 3) + math.fsum([t, part])
        return x * k + math.cos(math.pi * t), whole, math.isclose(t, 1.5), max(t, 1), t**2

    g = jit(f)
    return [g(np.ones(2), t) for t in (0.25, 1.5, -2.75, 3)]


# collections


def whole_counter(jit):
    def f(x):
        counts = collections.Counter("abca")
        counts.update(["b", "b"])
        counts["z"] += 2
        both = counts + collections.Counter(a=1)
        return x * counts["q"] + both.total(), counts.most_common(2), counts.most_common(), both

    return twice(jit, f)


def whole_defaultdict_ordereddict_and_deque(jit):
    groups = collections.defaultdict(list)
    recent = collections.deque(maxlen=3)
    order = collections.OrderedDict(a=1, b=2, c=3)

    def f(x):
        groups[len(recent)].append(x + 1)
        recent.extend([x, x * 2])
        recent.rotate(1)
        order.move_to_end(next(iter(order)))
        sums = collections.defaultdict(lambda: np.zeros(3))
        sums["k"] += x
        window = collections.deque([x], maxlen=2)
        window.appendleft(x - 1)
        return sum(recent), dict(sums), list(order), list(window), window.maxlen

    return twice(jit, f), dict(groups), list(recent), list(order)


def whole_chainmap_and_user_containers(jit):
    class Table(collections.abc.Mapping):
        def __init__(self, **items):
            self.data = items

        def __getitem__(self, key):
            return self.data[key]

        def __iter__(self):
            return iter(self.data)

        def __len__(self):
            return len(self.data)

    def f(x):
        scopes = collections.ChainMap({"a": x}, {"a": 0, "b": 2})
        scopes["c"] = x + 1
        items = collections.UserList([x])
        items.append(x * scopes["b"])
        table = Table(p=x, q=collections.UserDict(k=3)["k"])
        return dict(scopes), list(items), {**table}, table.get("r", 1), list(table.items())

    return twice(jit, f)


def whole_container_subclasses(jit):
    class Config(dict):
        __getattr__ = dict.__getitem__
        __setattr__ = dict.__setitem__

    class Stack(list):
        def append(self, item):
            super().append(item * 2)

    config = Config(rate=2.0)

    def f(x):
        config.rate += 1
        stack = Stack([x])
        stack.append(x * config.rate)
        return list(stack), isinstance(stack, collections.abc.Sequence), Config(a=x).a

    return twice(jit, f), dict(config)


def whole_read_only_mapping(jit):
    source = {"k": 2.0}
    view = types.MappingProxyType(source)
    g = jit(lambda x: (x * view["k"] + view.get("m", 0), list(view.items()), "m" in view))
    before = g(np.ones(2))
    source["m"] = 1.0
    return before, g(np.ones(2))


def whole_heapq_and_bisect(jit):
    def f(x):
        heap, edges = [], [1, 5]
        for rank in (3, 1, 2):
            heapq.heappush(heap, (rank, x * rank))
        bisect.insort(edges, 3)
        return heapq.heappop(heap), heapq.nlargest(2, edges), bisect.bisect(edges, 4), heap

    return twice(jit, f)


def whole_copies(jit):
    class State:
        def __init__(self, x):
            self.x, self.log = x, [x]

    def f(x):
        state = State(x + 1)
        shallow, deep = copy.copy(state), copy.deepcopy(state)
        state.x += 1
        return shallow.x, deep.x, deep.log[0] is deep.x, copy.copy([x]), copy.deepcopy({"a": x})

    return twice(jit, f)


def case_copies_follow_sharing_and_hooks(jit):
    class Hooked:
        def __deepcopy__(self, memo):
            return "hooked"

    def f(a, b, extra):
        first, second, other = copy.deepcopy([a, b, extra])
        first += 1
        return second, other == "hooked", other is extra, copy.deepcopy(a, {}), a

    g, x = jit(f), np.ones(2)
    calls = [(x, x + 0, 1), (x, x, 1), (x, x + 0, Hooked()), (x, x + 0, object())]
    return [g(*args) for args in calls]


def case_record_keys_change(jit):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Key:
        n: int

    def f(x, table, n):
        table[Key(n)] = table.get(Key(n), 0) + x
        return len(table)

    g, table = jit(f), {}
    sizes = [g(np.ones(2), table, n) for n in (1, 2, 1, 3, 2, 1)]
    return sizes, [(key.n, value) for key, value in table.items()]


def whole_list_and_dict_methods(jit):
    def f(x):
        items = [3, 1, 2]
        items.sort(reverse=True)
        items[1:2] = [7, 8]
        del items[::3]
        items *= 2
        items.remove(8)
        table = dict.fromkeys("ab", x) | {"c": x + 1}
        table |= [("d", items.index(8))]
        members = {1, 2, 3} - {2} | {9}
        members.symmetric_difference_update({1, 4})
        try:
            items.index(99)
        except ValueError:
            items.append(0)
        return items, table.popitem(), table, sorted(members), [1, 2] < [1, 3], (1, 2).count(1)

    return twice(jit, f)


def case_sequences_meet_arrays(jit):
    def f(x):
        items, pair = [1.0, 2.0, 3.0], (1.0,)
        items += x
        pair += x
        return items, pair, [0] * len(x), x in [x]

    return twice(jit, f)


# Classes


def whole_dataclass_helpers(jit):
    @dataclasses.dataclass(frozen=True, slots=True)
    class State:
        x: np.ndarray
        step: int = 0
        _: dataclasses.KW_ONLY
        rate: float = 0.5

    def f(x, state):
        moved = dataclasses.replace(state, x=state.x + x * state.rate, step=state.step + 1)
        names = [field.name for field in dataclasses.fields(moved)]
        try:
            moved.step = 9
        except dataclasses.FrozenInstanceError:
            names.append("frozen")
        return moved.x, moved.step, names, dataclasses.is_dataclass(moved)

    return twice(jit, f, State(np.ones(3)))


def whole_dataclass_as_dict(jit):
    @dataclasses.dataclass
    class Point:
        x: np.ndarray
        tags: list

    def f(x):
        point = Point(x + 1, [1, "a"])
        return dataclasses.asdict(point), dataclasses.astuple(point)

    return twice(jit, f)


def whole_dataclass_compared_and_shown(jit):
    @dataclasses.dataclass(order=True)
    class Version:
        major: int
        minor: int = 0

    def f(x):
        return x + (Version(1) < Version(1, 2)), Version(1) == Version(1), f"{Version(2)}"

    return twice(jit, f)


def whole_values_as_keys(jit):
    @dataclasses.dataclass(frozen=True)
    class Key:
        name: str

    table = {Key("a"): 2.0}

    def f(x, key):
        local = {Key("b"): x}
        return x * table[key] + local[Key("b")], Key("c") in table, len({Key("a"), key}), local

    return [(*rest, local[Key("b")]) for *rest, local in twice(jit, f, Key("a"))]


def whole_typed_tuples_and_generics(jit):
    T = typing.TypeVar("T")

    class Pair(typing.NamedTuple):
        a: np.ndarray
        b: float = 2.0

        def product(self):
            return self.a * self.b

    class Box(typing.Generic[T]):
        def __init__(self, item):
            self.item = item

    def f(x):
        pair = Pair._make([x, 3.0])
        items: list[float] = typing.cast(list[float], [Box(x).item])
        return pair.product(), Pair(x)._asdict(), pair._fields, items, repr(Pair(1))

    return twice(jit, f)


def whole_enums(jit):
    class Level(enum.IntEnum):
        LOW = 1
        HIGH = 4

    class Option(enum.Flag):
        SHIFT = enum.auto()
        FLIP = enum.auto()

    class Kind(enum.StrEnum):
        SUM = "sum"

        def apply(self, x):
            return getattr(x, self.value)()

    both = Option.SHIFT | Option.FLIP

    def f(x, level):
        table = {each: x * each.value for each in Level}
        if Option.FLIP in both and both & Option.SHIFT and level > Level.LOW:
            x = -x
        return x * int(level), table[level], level + 1, Kind("sum").apply(x), f"{Kind.SUM} {both}"

    return twice(jit, f, Level.HIGH)


def whole_descriptors_and_slots(jit):
    class Clipped:
        def __set_name__(self, owner, name):
            self.name = "_" + name

        def __get__(self, instance, owner):
            return self if instance is None else getattr(instance, self.name)

        def __set__(self, instance, value):
            setattr(instance, self.name, np.clip(value, 0, 1))

        def __delete__(self, instance):
            delattr(instance, self.name)

    class Cell:
        __slots__ = ("_level", "other")
        level = Clipped()

    kept = Cell()

    def f(x):
        cell = Cell()
        cell.level = kept.level = x
        out = cell.level
        del cell.level
        try:
            cell.extra = 1
        except AttributeError:
            out = out + 1
        return out, hasattr(cell, "level"), hasattr(kept, "other")

    return twice(jit, f), kept.level


def whole_attribute_hooks(jit):
    log = []

    class Watched:
        def __getattribute__(self, name):
            log.append(name)
            return super().__getattribute__(name)

        def __setattr__(self, name, value):
            object.__setattr__(self, name, value * 2)

    kept = Watched()

    def f(x):
        kept.v = x
        kept.__dict__.update(w=x + 1)
        return kept.v + kept.w, sorted(vars(kept))

    return twice(jit, f), log


def whole_abstract_classes_and_metaclasses(jit):
    class Registry(abc.ABCMeta):
        def __call__(cls, *args):
            cls.made += 1
            return super().__call__(*args)

    class Base(metaclass=Registry):
        made = 0

        @abc.abstractmethod
        def run(self, x): ...

    class Double(Base):
        def __new__(cls):
            return super().__new__(cls)

        def run(self, x):
            return x * 2

    def f(x):
        op = Double()
        return op.run(x), isinstance(op, Base), type(op).__name__, op.__class__.made

    return twice(jit, f), Double.made


def whole_class_defined_inside(jit):
    def f(x):
        class Local:
            k = 2

            def __init__(self, v):
                self.v = v

            @property
            def scaled(self):
                return self.v * self.k

        class Child(Local):
            k = 3

            def __init__(self):
                super().__init__(x + 1)

        return Local(x).scaled + Child().scaled

    return twice(jit, f)


def whole_operator_protocols(jit):
    class Base:
        __array_ufunc__ = None

        def __init__(self, v):
            self.v = v

        def __add__(self, other):
            return NotImplemented

        def __radd__(self, other):
            return self.v + 100

        def __imul__(self, k):
            self.v = self.v * k
            return self

        def __matmul__(self, other):
            return self.v @ other.v

        def __index__(self):
            return 1

        def __bool__(self):
            return False

        def __contains__(self, item):
            return item

        def __format__(self, spec):
            return spec[::-1]

    class Child(Base):
        def __radd__(self, other):
            return self.v - 100

    def f(x):
        a = Base(x)
        a *= 2
        picked = operator.index(a)
        return a + Child(x), x + a, 1 + a, a @ a, picked, a or 5, 3 in a, f"{a:xy}"

    return twice(jit, f)


def whole_match_classes(jit):
    @dataclasses.dataclass
    class Add:
        left: object
        right: object

    class Op(enum.Enum):
        NEG = 1

    def evaluate(node):
        match node:
            case Add(left, right=0):
                return evaluate(left)
            case Add(left, right):
                return evaluate(left) + evaluate(right)
            case (Op.NEG, inner):
                return -evaluate(inner)
            case np.ndarray(ndim=1, shape=(n,)) as array:
                return array * n
            case str() | None:
                return 0
            case float(value):
                return value

    return twice(jit, lambda x: evaluate(Add(Add(x, 0), (Op.NEG, Add(2.5, "s")))))


def whole_strings(jit):
    class Named:
        def __str__(self):
            return "named"

        def __repr__(self):
            return "<named>"

    def f(x, name):
        parts = name.upper().split("_")
        key = "-".join(p.lower() for p in parts) + f"{x.shape}{x.dtype}{len(x)=}"
        shown = "%s %d" % (name, 2), "{} {k!r}".format(1, k=name)  # noqa: UP031, UP032
        return (
            {key: x + 1},
            shown,
            f"{Named()} {Named()!r:>9} {[1]}",
            name[::-1],
            name.startswith(("a", "b")),
        )

    return twice(jit, f, "a_b")


# Exceptions and `with`


def whole_exception_chaining(jit):
    class Failure(Exception):
        def __init__(self, message, partial):
            super().__init__(message)
            self.partial = partial

    def f(x):
        try:
            try:
                {}["k"]
            except KeyError as error:
                raise Failure("no key", x + 1) from error
        except Failure as error:
            causes = type(error.__cause__), error.__context__.args, error.__suppress_context__
            return error.partial, str(error), causes, sys.exc_info()[0] is Failure

    return twice(jit, f)


def case_exception_kept_and_returned(jit):
    def f(x):
        error = ValueError("unused", x + 1)
        error.add_note("a note")
        return error

    return [(type(e), e.args, e.__notes__) for e in twice(jit, f)]


def whole_finally_on_every_way_out(jit):
    def pick(x):
        for k in range(4):
            try:
                if k == 1:
                    continue
                x = x + 1 / (2 - k)
            except ZeroDivisionError:
                break
            finally:
                x = x * 2
        return x

    return twice(jit, pick)


def whole_builtin_errors_are_caught(jit):
    def f(x):
        actions = (
            lambda: [][0],
            lambda: int("x"),
            lambda: None + 1,
            lambda: len(3),
            lambda: iter(3),
            lambda: x.missing,
            lambda: math.sqrt(-1),
            lambda: len(x)[0],
            lambda: float(None),
            lambda: list(zip([1], [], strict=True)),
        )
        errors = []
        for action in actions:
            try:
                action()
            except Exception as error:
                errors.append((type(error), str(error)))
        return x + len(errors), errors

    return twice(jit, f)


def whole_exit_stack_and_suppress(jit):
    log = []

    @contextlib.contextmanager
    def scope(name):
        log.append(name)
        try:
            yield len(log)
        except IndexError:
            log.append("swallowed")
        finally:
            log.append("/" + name)

    def f(x):
        with contextlib.suppress(KeyError), contextlib.nullcontext(2) as k:
            x = x * k
            x = {}[k]
        with contextlib.ExitStack() as stack:
            stack.callback(log.append, "callback")
            x = x + sum(stack.enter_context(scope(name)) for name in "ab")
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope("c"))
            x = [][0]
        return scope("d")(np.negative)(x)

    return twice(jit, f), log


def whole_error_passes_through_context_manager(jit):
    @contextlib.contextmanager
    def plain():
        yield

    def f(x):
        try:
            with plain(), contextlib.closing(v for v in [x]):
                x = x + 1
                raise ValueError("inside")
        except ValueError as error:
            return x, error.args

    return twice(jit, f)


def case_exception_groups(jit):
    def f(x):
        try:
            x = x + 1
            raise ExceptionGroup("both", [KeyError(1), ValueError(2)])
        except* KeyError:
            x = x * 2
        except* ValueError:
            x = x - 5
        return x

    return twice(jit, f)


def whole_errors_of_several_kinds_dispatch(jit):
    class Retry(Exception):
        pass

    def check(x, attempts):
        assert x.ndim == 1, f"bad {x.shape}"
        if attempts < 2:
            raise Retry
        raise OSError(2, "missing") from None

    def f(x):
        seen = []
        for attempts, value in enumerate((x[None], x, x)):
            try:
                check(value, attempts)
            except (Retry, AssertionError) as error:
                seen.append(repr(error))
            except OSError as error:
                seen.append((type(error), error.errno, str(error)))
        return x * len(seen), seen

    return twice(jit, f)


def case_missing_names_are_caught(jit):
    def f(x):
        if x.ndim == 2:
            y = x
        try:
            return y
        except UnboundLocalError:
            x = x + 1
        try:
            x = x + undefined
        except NameError as error:
            x = x * len(error.name)
        return x, getattr(np, "absent", 1), hasattr(math, "tau"), hasattr(x, "shape")

    return twice(jit, f)


def whole_imports_inside(jit):
    def f(x):
        import math as m
        from functools import reduce

        import numpy.linalg

        return reduce(np.add, [x, m.pi]), numpy.linalg.norm(x)

    return twice(jit, f)


def whole_types_made_inside(jit):
    def f(x):
        box = types.SimpleNamespace(a=x, **{"b": 2})
        box.c = box.a * box.b
        sentinel = object()
        same = box == types.SimpleNamespace(**vars(box))
        return box.c, {}.get(1, sentinel) is sentinel, same

    return twice(jit, f)


def whole_dict_views(jit):
    def f(x, table):
        both = table.keys() & {"a", "z"}
        rest = {k: v for k, v in table.items() if k not in both}
        backwards = dict(reversed(table.items()))
        best = max(table, key=table.get)
        return x * sum(table.values()), rest, backwards, best, ("a", 1) in table.items(), both

    return twice(jit, f, {"a": 1, "b": 2})


def whole_sets(jit):
    allowed = frozenset({"a", "b"})

    def f(x, names):
        chosen = {name for name in names if name in allowed} | set(allowed)
        chosen.difference_update(["a"])
        return x * len(chosen), sorted(chosen), chosen <= allowed, frozenset(names) == allowed

    return twice(jit, f, ["a", "c"])


def whole_nested_structures_are_mapped(jit):
    Pair = collections.namedtuple("Pair", "a b", defaults=[1.0])

    def walk(fn, tree):
        if isinstance(tree, collections.abc.Mapping):
            return type(tree)((k, walk(fn, v)) for k, v in tree.items())
        if isinstance(tree, tuple) and hasattr(tree, "_fields"):
            return type(tree)(*(walk(fn, v) for v in tree))
        if isinstance(tree, list | tuple):
            return type(tree)(map(functools.partial(walk, fn), tree))
        return fn(tree)

    def f(x):
        tree = collections.OrderedDict(p=[x, (x, 2)], q=Pair(x), r={"k": x})
        out = walk(lambda v: v * 2, tree)
        return out["p"], tuple(out["q"]), out["r"], list(out)

    return twice(jit, f)


def whole_numbers_and_their_methods(jit):
    def f(x, n):
        k = n.bit_length() + int("12") + float("1.5") + abs(-n) + pow(n, 2, 5) + (2.0).is_integer()
        z = complex(n, 1)
        checks = isinstance(n, numbers.Integral), isinstance(x, typing.Sequence), type(n) is int
        return x * k + z.real, z.conjugate(), checks, bin(n), round(2.5), 2**70 % 7, b"a" * n

    return twice(jit, f, 5)


def whole_formatting_of_objects(jit):
    class Named:
        def __repr__(self):
            return "<named>"

    def f(x):
        items = [Named(), {"k": (Named(),)}]
        return x + 1, f"{items}", "%s|%r" % (Named(), 2), "{!r:>9}".format(Named())  # noqa: UP031, UP032

    return twice(jit, f)


def whole_class_state_and_registries(jit):
    class Node:
        count = 0
        registry: typing.ClassVar = {}

        def __init_subclass__(cls):
            Node.registry[cls.__name__] = cls

        def __init__(self, v):
            type(self).count += 1
            self.__secret = v

        def __call__(self, x):
            return x * self.__secret

        def __len__(self):
            return 0

    class Leaf(Node):
        pass

    def f(x):
        node = Node.registry["Leaf"](x)
        return node(x), bool(node), list(node.__dict__), Leaf.__mro__[1].count

    return twice(jit, f), Leaf.count


def whole_enum_lookups(jit):
    class Mode(enum.Enum):
        A = (1, "one")
        B = (2, "two")

        def __init__(self, k, word):
            self.k, self.word = k, word

        @property
        def double(self):
            return self.k * 2

    class Access(enum.IntFlag):
        R, W, BOTH = 1, 2, 3

    def f(x, mode):
        checks = mode == Mode.A, mode in (Mode.B,), mode in Mode, len(Mode), list(Mode.__members__)
        flags = Access.R | Access.W
        return x * mode.double, checks, str(mode), repr(mode), bool(flags & Access.W), flags.value

    return twice(jit, f, Mode.B)


def whole_ranges_and_slices_as_arguments(jit):
    def f(x, span, cut, steps):
        return sum(x[cut] * k for k in span), span[1], len(span), [x * v for v in steps]

    return twice(jit, f, range(1, 7, 2), slice(0, 2), {2.0})


def case_identity_of_objects(jit):
    def f(x):
        items, seen, total = [x, x + 1, x], set(), 0
        for item in items:
            if id(item) not in seen:
                seen.add(id(item))
                total = total + item
        return total

    return twice(jit, f)
