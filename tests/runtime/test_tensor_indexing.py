import itertools

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import stillframe as sf

DATA = np.arange(24.0).reshape(2, 3, 4)
ENTRIES = [1, -1, s_[:], s_[::-2], s_[5:], None, ..., [1, 0, 1], np.array([[0], [-1]]), True]
KEYS = [
    (),
    s_[1, 2, 3],
    s_[1, 2, 3, ...],
    s_[-9:9, 2:0:-1, 1::2],
    np.int8(1),
    np.array(1),
    s_[:, np.array(1), [0, 2]],
    [],
    False,
    range(2),
    np.array([1, 0], np.uint8),
    [True, False],
    DATA % 5 == 0,
    DATA[..., 0] > 5,
    s_[:, DATA[0] > 5],
    s_[[True, False], :, [1, 2]],
    s_[..., [False] * 4],
]


def as_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(as_tensors, key))
    return sf.to_tensor(key) if isinstance(key, np.ndarray) else key


def check_key(key, tensor_key):
    array, tensor = DATA.copy(), sf.to_tensor(DATA)
    expected, found = array[key], tensor[tensor_key]
    assert_array_equal(found.numpy(), expected, f"reading {key}", strict=True)
    assert np.shares_memory(found.numpy(), tensor.numpy()) == np.shares_memory(expected, array), key
    for value in (-1, -np.arange(expected.size).reshape(expected.shape)):
        array[key] = tensor[tensor_key] = value
        assert_array_equal(tensor, array, f"writing {key}")
    array[key] += 100
    tensor[tensor_key] += 100
    assert_array_equal(tensor, array, f"adding at {key}")


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reads_and_writes_match_numpy(key):
    check_key(key, key)
    check_key(key, as_tensors(key))


@pytest.mark.parametrize("length", [1, 2, 3])
def test_every_combination_of_entries_matches_numpy(length):
    for key in itertools.product(ENTRIES, repeat=length):
        if sum(entry is ... for entry in key) < 2:
            check_key(key, key)


@pytest.mark.parametrize(
    "key",
    [
        2,
        -3,
        [2],
        s_[:, [-4]],
        s_[0, 0, 0, 0],
        s_[..., ...],
        0.5,
        [0.5],
        "a",
        [True],
        ([0, 1], [0] * 3),
    ],
    ids=str,
)
def test_bad_keys_raise_index_errors_and_write_nothing(key):
    tensor = sf.to_tensor(DATA)
    for x in (DATA, tensor):
        with pytest.raises(IndexError):
            x[key]
    with pytest.raises(IndexError):
        tensor[key] = -1
    assert_array_equal(tensor, DATA)


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x.T,
        lambda x: x.reshape(4, 6)[1:, ::2].T,
        lambda x: x.ravel(),
        lambda x: x.flatten(),
        lambda x: x.T.reshape(-1),
        lambda x: x[:, 1:].reshape(2, 8),
        lambda x: x[..., ::2].ravel(),
        lambda x: np.flip(x, 1),
        lambda x: np.moveaxis(x, 0, -1)[0],
        lambda x: np.split(x, 2, axis=2)[1],
        lambda x: np.expand_dims(x, 1).squeeze(),
        lambda x: x.copy(),
        lambda x: x.astype(np.float64),
        lambda x: +x,
    ],
)
def test_views_and_copies_are_where_numpy_has_them(derive):
    def program(x):
        derived = derive(x)
        derived *= 2
        x += 1
        return x, derived

    for found, expected in zip(program(sf.to_tensor(DATA)), program(DATA.copy())):
        assert_array_equal(found.numpy(), expected, strict=True)


def test_overlapping_writes_read_the_old_values():
    x = sf.arange(5)
    x[1:] += x[:-1]
    assert x.tolist() == [0, 1, 3, 5, 7]
    x[...] = x[::-1]
    assert x.tolist() == [7, 5, 3, 1, 0]
    x[::2] = x[:3]
    assert x.tolist() == [7, 5, 5, 1, 3]


def test_add_at_accumulates_repeated_indices():
    x = sf.zeros(3)
    np.add.at(x, [0, 0, 2], 1.0)
    assert x.tolist() == [2, 0, 1]


def test_a_broadcast_view_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        sf.broadcast_to(sf.ones(2), (2, 2))[0] = 0


def test_what_shares_memory_with_numpy():
    array = np.zeros(2)
    shared, copied = sf.from_numpy(array), sf.to_tensor(array)
    array[0] = 1
    shared.detach()[1] = 2
    assert shared.tolist() == array.tolist() == [1, 2] and copied.tolist() == [0, 0]
    np.from_dlpack(copied)[0] = 3
    copied.numpy()[1] = 4
    assert copied.tolist() == [3, 4]
