import weakref

import numpy as np
import pytest

import stillframe as sf


def leaf(*values):
    return sf.to_tensor(values, np.float64, requires_grad=True)


def test_gradients_accumulate_in_memory_of_their_own():
    x, y, seed = leaf(1), leaf(1), sf.ones(1, np.float64)
    (x + y).backward(seed)
    (x * 3).backward()
    assert (x.grad.item(), y.grad.item(), seed.item()) == (4, 1, 1)


def test_no_grad_and_detach_cut_the_tape():
    x = leaf(2)
    with pytest.raises(KeyError), sf.no_grad():
        assert not (x * 2).requires_grad
        raise KeyError
    assert not sf.no_grad()(lambda: x * 2)().requires_grad
    (x * x.detach()).backward()
    assert x.grad.item() == 2


def test_a_second_backward_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x.detach().sum().backward(), RuntimeError, "requires a gradient"),
        (lambda x: (x * 2).backward(), RuntimeError, "needs `grad`"),
        (lambda x: (x * 2).backward(sf.ones(3)), ValueError, "shape"),
        (lambda x: x.fill(0), RuntimeError, "no_grad"),
        (lambda x: x[:1].fill(0), RuntimeError, "no_grad"),
        (lambda x: np.median(x), NotImplementedError, "no gradient"),
        (lambda x: np.cbrt(x).sum().backward(), NotImplementedError, "no gradient"),
        (lambda x: setattr(x, "grad", sf.ones(3)), ValueError, "does not fit"),
    ],
)
def test_misuse_is_explained(action, error, message):
    x = leaf(1, 2)
    with pytest.raises(error, match=message):
        action(x)
    assert x.tolist() == [1, 2] and x.grad is None


@pytest.mark.parametrize(
    "alias", [lambda y: y, lambda y: y[1:], lambda y: y.detach(), lambda y: y.reshape(2, 1).T]
)
@pytest.mark.parametrize("saved", ["operand", "result"])
def test_overwriting_a_saved_value_is_an_error(alias, saved):
    x = leaf(1, 2)
    y = x + 1
    out = np.sin(y) if saved == "operand" else np.exp(y)
    loss = out.sum()
    alias(y if saved == "operand" else out)[...] = 0
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()
    assert x.grad is None


def test_overwriting_a_saved_leaf_under_no_grad_is_an_error():
    x = leaf(3)
    loss = x * x
    with sf.no_grad():
        x -= 1
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


def test_a_value_that_no_gradient_needs_may_be_overwritten():
    x = leaf(1)
    y = x + 1
    loss = y * 3
    y[...] = 0
    loss.backward()
    assert x.grad.item() == 3


@pytest.mark.parametrize("wrap", [sf.from_numpy, lambda array: array])
def test_a_write_to_a_shared_array_leaves_the_gradient_right(wrap):
    x, array = leaf(1, 1), np.array([2.0, 3.0])
    loss = (x * wrap(array)[::-1]).sum()
    array[:] = 0
    loss.backward()
    assert x.grad.tolist() == [3, 2]


@pytest.mark.parametrize("export", [sf.Tensor.numpy, np.asarray, np.from_dlpack])
@pytest.mark.parametrize("early", [True, False])
def test_a_write_to_exported_memory_leaves_the_gradient_right(export, early):
    x, factor = leaf(1, 1), sf.to_tensor([1.0, 2.0, 3.0], np.float64)
    memory = export(factor) if early else None
    loss = (x * factor[:0:-1]).sum()
    (memory if early else export(factor[:]))[:] = 0
    loss.backward()
    assert x.grad.tolist() == [3, 2] and factor.tolist() == [0, 0, 0]


def test_changing_an_index_array_leaves_the_gradient_right():
    x, index = leaf(1, 1), np.array([0, 0])
    loss = x[index].sum()
    index[:] = 1
    loss.backward()
    assert x.grad.tolist() == [2, 0]


def test_a_chain_of_100_000_ops_is_walked_and_freed_without_recursion():
    x = y = leaf(1)
    first = weakref.ref((y := -y).grad_fn)
    for _ in range(99_999):
        y = -y
    y.backward()
    assert x.grad.item() == 1 and first() is not None
    del y
    assert first() is None


def test_saved_values_are_freed_without_the_cycle_collector():
    y = np.exp(leaf(1))
    step = weakref.ref(y.grad_fn)
    del y
    assert step() is None
