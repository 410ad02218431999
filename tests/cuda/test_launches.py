"""What a compiled call asks of the device: launches, replays, streams, and waits."""

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, optim
from stillframe.kernels.cuda import device
from stillframe.runtime import devices


@pytest.fixture
def replaying(monkeypatch):
    monkeypatch.setenv("STILLFRAME_CUDA_GRAPHS", "1")


@pytest.fixture(params=["0", "1"], ids=["launched", "replayed"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("STILLFRAME_CUDA_GRAPHS", request.param)


def on_gpu(values):
    return devices.move(np.array(values, np.float32), "cuda:0")


def second_call(imitated, function, *args):
    """Its result, with only its own activity in the log."""
    compiled = sf.to_static(function, full_graph=True)
    compiled(*args)
    imitated.log.clear()
    return compiled(*args)


def training_step(place, wrap):
    sf.seed(0)
    model = nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 4))
    x, y = sf.randn((16, 20)).to(place), sf.randn((16, 4)).to(place)
    opt = optim.Adam(model.to(place).parameters(), 0.01)

    @wrap
    def step():
        opt.zero_grad()
        loss = ((model(x) - y) ** 2).mean()
        loss.backward()
        opt.step()
        return loss

    return step


def test_a_chain_is_one_launch_and_replay_is_off(imitated):
    second_call(imitated, lambda x: np.tanh(x * 2 + 1) - x, on_gpu([1, 2]))
    assert [what for what, _ in imitated.log] == ["launch"]


def test_a_replayed_training_step_is_one_launch(imitated, replaying):
    step = training_step("cuda", sf.to_static(full_graph=True))
    step(), step()
    imitated.log.clear()
    step()
    assert [what for what, _ in imitated.log if what != "upload"] == ["replay"]
    assert imitated.count("upload") <= 1  # of addresses


def test_results_outlive_later_calls(cupy, either_way):
    step = training_step("cuda", sf.to_static(full_graph=True))
    losses, eager = [step() for _ in range(5)], training_step("cpu", lambda f: f)
    expected = [eager().item() for _ in losses]
    np.testing.assert_allclose([loss.item() for loss in losses], expected, rtol=1e-5)


def test_sizes_and_arrays_may_change_between_replays(cupy, replaying):
    centred = sf.to_static(lambda x: x - x.mean(), full_graph=True)
    inputs = [np.arange(size) ** 2 for size in (3, 3, 5, 6, 7, 8, 9, 3, 9)]
    for x, found in zip(inputs, [centred(on_gpu(x)) for x in inputs]):
        np.testing.assert_allclose(found.get(), x - x.mean(), atol=1e-5)


def test_work_goes_on_the_current_stream(imitated, either_way):
    x, stream = on_gpu(np.ones((200, 200))), devices.namespace("cuda").cuda.Stream()
    compiled = sf.to_static(lambda x: (x + 1) @ x + 1, full_graph=True)
    compiled(x)
    imitated.log.clear()
    with stream:
        found = compiled(x)
    assert {used for _, used in imitated.log} == {stream} and imitated.count("call") == 1
    assert (found.get() == 401).all()


def test_two_streams(cupy, either_way):
    compiled = sf.to_static(lambda x: x / x.sum() + cupy.array([1, 2], "f"), full_graph=True)
    streams, found = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], []
    for stream, values in zip(streams, ([1, 3], [2, 2])):
        with stream:
            found.append(compiled(on_gpu(values)))
    for stream in streams:
        stream.synchronize()
    assert [each.tolist() for each in found] == [[1.25, 2.75], [1.5, 2.5]]


def counted(x):
    for _ in range(50):
        x = x + x.max()
        x = x / 2
    return x


@sf.capture_control_flow
def branching(x):
    return x * 2 if x.sum() > 0 else x - 1


@sf.capture_control_flow
def halving(x):
    while x.max() > 1:
        x = x / 2
    return x


# `halving` tests four times, and the caller then reads which way the graph left the loop.
@pytest.mark.parametrize(("function", "conditions"), [(counted, 0), (branching, 1), (halving, 5)])
def test_the_host_waits_only_for_conditions(imitated, either_way, function, conditions):
    found = second_call(imitated, function, on_gpu([8, 2]))
    assert imitated.count("wait") == conditions
    np.testing.assert_allclose(found.get(), function(np.float32([8, 2])), rtol=1e-6)


def test_checked_indices_cost_one_wait(imitated, either_way):
    x, at = on_gpu([4, 5, 6]), devices.move(np.array([2, 0]), "cuda:0")
    found = second_call(imitated, lambda x, at: x[at] + (x * 2)[at - 1], x, at)
    assert imitated.count("wait") == 1 and found.tolist() == [16, 16]


def test_large_float16_batches_are_multiplied_one_by_one(imitated, monkeypatch):
    monkeypatch.setattr(device, "_WORTH_A_LAUNCH", 4**3)
    x = np.arange(48, dtype=np.float16).reshape(3, 4, 4) % 5
    found = second_call(imitated, lambda x: x @ x, devices.move(x, "cuda:0"))
    assert imitated.count("call") == 3 and found.tolist() == (x @ x).tolist()


def test_the_second_gpu(imitated, either_way):
    x = devices.move(np.arange(3.0), "cuda:1")
    found = second_call(imitated, lambda x: np.sort(-x) * 2, x)
    assert found.device.id == 1 and found.tolist() == [-4, -2, 0] and imitated.device == 0
