"""Optimizers, schedules, clipping and loss scaling, eagerly and compiled."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim
from stillframe.optim import lr_scheduler as schedules

GOLDEN = json.loads((Path(__file__).parent / "golden/golden.json").read_text())
NAMES = "SGD Adam AdamW Adagrad Adadelta RMSprop RMSpropGraves MSVAG SMORMS3 AdaBound".split()
TOLERANCES = {np.float16: 5e-3, np.float32: 2e-6, np.float64: 1e-13}
MODES = {"eager": lambda f: f, "compiled": sf.to_static(full_graph=True)}
overflows = pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")


@pytest.fixture
def cache():
    with sf.translation_cache() as fresh:
        yield fresh


@pytest.fixture(params=MODES)
def jit(request, cache):
    return MODES[request.param]


@pytest.fixture(scope="module")
def golden():
    with np.load(Path(__file__).parent / "golden/golden.npz") as arrays:
        yield arrays


def snapshot(opt):
    """Copies of the parameters and of their state."""
    params = [param for group in opt.param_groups for param in group["params"]]
    state = [each for row in opt.state_dict()["state"].values() for each in row.values()]
    return [np.array(each) for each in params + state]


# Formulas

TORCH_CASES = [
    *((name, {}) for name in NAMES[:6]),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.5), "weight_decay": 0.3, "amsgrad": True}),
    ("Adagrad", {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "momentum": 0.5, "centered": True}),
]


@pytest.mark.parametrize(("name", "settings"), TORCH_CASES)
def test_updates_and_state_agree_with_pytorch(jit, name, settings):
    """One group holds every dtype, and its last parameter has a gradient on every other step."""
    torch = pytest.importorskip("torch")
    values = np.random.default_rng(0).standard_normal((9, 5)).astype(np.float16)
    ours = [nn.Parameter(values[0].astype(dtype)) for dtype in (*TOLERANCES, np.float64)]
    theirs = [torch.tensor(values[0], dtype=torch.float64) for _ in ours]
    opt = getattr(optim, name)(ours, **settings)
    reference = getattr(torch.optim, name)(theirs, **settings)
    step = jit(opt.step)
    for at, grad in enumerate(values[1:]):
        opt.zero_grad()
        reference.zero_grad()
        for param, twin in list(zip(ours, theirs))[: 3 + at % 2]:
            param.grad, twin.grad = sf.to_tensor(grad, param.dtype), torch.tensor(grad).double()
        step()
        reference.step()
        assert all(param.grad.tolist() == grad.tolist() for param in ours[:3])
    for param, twin, dtype in zip(ours, theirs, (*TOLERANCES, np.float64)):
        assert param.dtype == dtype and param.requires_grad and param.grad_fn is None
        assert_allclose(param, twin, TOLERANCES[dtype], TOLERANCES[dtype])
    state, expected = opt.state_dict()["state"], reference.state_dict()["state"]
    assert all(each.itemsize >= 4 for each in state[0].values())
    for key in set(state[3]) - {"step"} if name == "SGD" else state[3]:
        assert_allclose(state[3][key], expected[3][key], 1e-12)


def from_chainer(case):
    """Our optimizer and its settings, or None where Chainer's formula is not PyTorch's."""
    name, settings = case["optimizer"], dict(case["hyperparameters"])
    if name == "NesterovAG" or settings.pop("adabound", True) is False:
        return None
    assert settings.pop("eta", 1) == 1 and settings.pop("weight_decay_rate", 0) == 0
    if name == "Adam":
        betas = settings.pop("beta1"), settings.pop("beta2")
        settings.update(lr=settings.pop("alpha"), betas=betas)
    names = {"AdaDelta": "Adadelta", "AdaGrad": "Adagrad", "Adam": "AdaBound"}
    return getattr(optim, "SGD" if name.endswith("SGD") else names.get(name, name)), settings


@pytest.mark.parametrize(
    "case", list(filter(from_chainer, GOLDEN["optimizers"])), ids=lambda case: case["name"]
)
def test_trajectories_agree_with_chainer(jit, cache, golden, case):
    kind, settings = from_chainer(case)
    param = nn.Parameter(golden[case["param0"]])
    step = jit(kind([param], **settings).step)
    for grad, expected in zip(golden[case["grads"]], golden[case["trajectory"]], strict=True):
        param.grad = sf.to_tensor(grad)
        step()
        assert_allclose(param, expected, 1e-11)
    assert cache.translate_count <= 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_linear_model_learns_a_hyperplane(jit, cache, name, dtype):
    sf.seed(0)
    model, normal = nn.Linear(10, 2, dtype=dtype), sf.randn(10, dtype)
    settings = {"lr": 0.05 if name in ("Adam", "AdamW", "AdaBound") else 0.1}
    if name == "Adadelta":  # Chainer's settings: it has no rate, which is PyTorch's lr=1
        settings = {"lr": 1.0, "rho": 0.95, "eps": 1e-5}
    opt = getattr(optim, name)(model.parameters(), **settings)

    @jit
    def step(x, y):
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()

    batches = sf.randn((100, 32, 10), dtype)
    for x, y in zip(batches, (batches @ normal > 0).astype(np.int64)):
        step(x, y)
    x = sf.randn((500, 10), dtype)
    assert (model(x).argmax(axis=1) == (x @ normal > 0)).mean() > 0.9
    assert model.weight.dtype == dtype and cache.translate_count <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_zero_and_steady_gradients_give_finite_steps(name):
    param = nn.Parameter([1.0, 1.0])
    settings = {"RMSpropGraves": {"alpha": 0.3}, "RMSprop": {"alpha": 0.3, "centered": True}}
    opt = getattr(optim, name)([param], **settings.get(name, {}))
    opt.param_groups[0]["weight_decay"] = 0
    param.grad = sf.to_tensor([0, 777.7])
    for _ in range(40):
        opt.step()
    assert param[0] == 1 and -np.inf < param[1] < 1


def test_half_precision_gradients_are_squared_in_float32():
    parameter = nn.Parameter(sf.zeros(2, np.float16))
    parameter.grad = sf.to_tensor([1e-4, 6e4], np.float16)
    optim.Adam([parameter], lr=0.5).step()
    assert_allclose(parameter, [-0.5, -0.5], rtol=1e-3)


def test_groups_have_their_own_writable_settings():
    a, b = nn.Parameter([0.0]), nn.Parameter([0.0])
    opt = optim.SGD([{"params": [a]}, {"params": b, "lr": 2}], lr=1)
    a.grad, b.grad = sf.ones(1), sf.ones(1)
    opt.step()
    assert (a.item(), b.item()) == (-1, -2)
    opt.param_groups[0].update(lr=4, momentum=0.5)
    opt.step()
    opt.step()
    assert (a.item(), b.item()) == (-11, -6)
    opt.zero_grad()
    assert a.grad is None and b.grad is None


def test_a_copied_optimizer_follows_the_copied_model():
    model = nn.Linear(1, 1)
    twin, opt = copy.deepcopy((model, optim.SGD(model.parameters(), lr=1)))
    twin(sf.ones(1)).backward()
    opt.step()
    assert_allclose(twin.bias, model.bias.numpy() - 1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: optim.SGD(p), TypeError, "model.parameters"),
        (lambda p: optim.SGD(nn.Linear(1, 1)), TypeError, "model.parameters"),
        (lambda p: optim.SGD([]), ValueError, "no parameters"),
        (lambda p: optim.SGD([np.ones(1)]), TypeError, "only Tensors"),
        (lambda p: optim.SGD([p * 2]), ValueError, "only leaves"),
        (lambda p: optim.SGD([p, p]), ValueError, "twice"),
        (lambda p: optim.SGD([{"params": [p], "lr": -1}]), ValueError, "lr"),
        (lambda p: optim.SGD([p], nesterov=True), ValueError, "nesterov"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError, "betas"),
        (lambda p: optim.Adam([p], eps=np.nan), ValueError, "eps"),
        (lambda p: optim.SGD([{"params": {p}}]), TypeError, "fixed order"),
        (lambda p: optim.MSVAG([p], beta=1), ValueError, "beta"),
        (lambda p: optim.AdaBound([p], gamma=0), ValueError, "gamma"),
        (lambda p: optim.SGD([p]).loss_scaling(scale=0), ValueError, "scale"),
        (lambda p: optim.SGD([p]).loss_scaling(interval=0), ValueError, "interval"),
        (lambda p: optim.clip_grad_norm_(p, -1), ValueError, "max_norm"),
        (lambda p: optim.clip_grad_value_(p, -1), ValueError, "clip_value"),
        (lambda p: schedules.StepLR(optim.SGD([p]), 0), ValueError, "step_size"),
        (lambda p: schedules.SequentialLR(optim.SGD([p]), [], [1]), ValueError, "milestones"),
        (lambda p: optim.SGD([{"param": [p]}]), ValueError, 'needs the key "params"'),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(nn.Parameter([1.0]))


# Clipping


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("clip_grad_norm_", (1.0,)),
        ("clip_grad_norm_", (1e6, 1)),
        ("clip_grad_norm_", (2.0, np.inf)),
        ("clip_grad_value_", (100.0,)),
    ],
)
def test_clipping_agrees_with_pytorch(jit, name, args, dtype):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    grads = [np.array(300 * rng.standard_normal(shape), dtype) for shape in ((2, 3), ())]
    ours, theirs = [nn.Parameter(g) for g in grads], [torch.tensor(g).double() for g in grads]
    for param, twin, grad in zip(ours, theirs, grads):
        param.grad, twin.grad = sf.to_tensor(grad), twin.clone()
    norm = jit(getattr(optim, name))([*ours, nn.Parameter([1.0])], *args)
    expected = getattr(torch.nn.utils, name)(theirs, *args)
    assert norm is expected is None or norm.item() == pytest.approx(expected.item(), 1e-6)
    for param, twin in zip(ours, theirs):
        assert param.grad.dtype == dtype
        assert_allclose(param.grad, twin.grad, TOLERANCES[dtype])


# Schedules

SCHEDULES = {
    "step": lambda m, opt: m.StepLR(opt, 3, 0.5),
    "multi-step": lambda m, opt: m.MultiStepLR(opt, [3, 7, 7]),
    "cosine": lambda m, opt: m.CosineAnnealingLR(opt, 8, 0.01),
    "warm-up": lambda m, opt: m.LinearLR(opt, 0.1, total_iters=4),
    "lambda": lambda m, opt: m.LambdaLR(opt, lambda epoch: 1 / (1 + epoch)),
    "sequence": lambda m, opt: m.SequentialLR(
        opt, [m.LinearLR(opt), m.CosineAnnealingLR(opt, 4), m.StepLR(opt, 2)], [3, 7]
    ),
}


def two_groups(module, params):
    return module.SGD([{"params": params[:1]}, {"params": params[1:], "lr": 2}], lr=0.5)


@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_rates_agree_with_pytorch(make):
    torch = pytest.importorskip("torch")
    reference = two_groups(torch.optim, [torch.ones(1), torch.ones(1)])
    theirs = make(torch.optim.lr_scheduler, reference)
    ours = make(schedules, two_groups(optim, [sf.ones(1), sf.ones(1)]))
    for _ in range(12):
        assert_allclose(ours.get_last_lr(), theirs.get_last_lr(), 1e-12)
        reference.step()
        theirs.step()
        ours.step()


@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("inside", [True, False])
def test_a_schedule_costs_at_most_one_translation(cache, make, inside):
    def run(jit):
        params = [nn.Parameter([1.0]), nn.Parameter([2.0])]
        opt = two_groups(optim, params)
        schedule = make(schedules, opt)

        @jit
        def step():
            opt.minimize(params[0] + params[1])
            if inside:
                schedule.step()

        for _ in range(12):
            step()
            if not inside:
                schedule.step()
        return [param.item() for param in params] + schedule.get_last_lr()

    assert_allclose(run(MODES["compiled"]), run(MODES["eager"]), 1e-6)
    assert cache.translate_count == 1 + inside


@pytest.mark.parametrize("name", NAMES)
def test_a_rate_set_by_hand_costs_one_translation(cache, name):
    def run(jit):
        param = nn.Parameter([1.0, -2.0])
        opt = getattr(optim, name)([param], weight_decay=0.1)
        step = jit(lambda: opt.minimize((param * param).sum()))
        for lr in (0.1, 0.05, 0.0, 0.02):
            opt.param_groups[0]["lr"] = lr
            step()
        return param

    assert_allclose(run(MODES["compiled"]), run(MODES["eager"]), 2e-6)
    assert cache.translate_count == 2


def test_two_schedules_do_not_silently_overwrite_each_other():
    opt = optim.SGD([sf.ones(1)])
    first, _ = schedules.LinearLR(opt), schedules.StepLR(opt, 2)
    with pytest.raises(RuntimeError, match="SequentialLR"):
        first.step()


# Loss scaling


@overflows
@pytest.mark.parametrize("case", GOLDEN["loss_scaling"], ids=lambda case: case["name"])
def test_scales_agree_with_chainer(jit, cache, golden, case):
    param, twin = (nn.Parameter(golden[case["param0"]]) for _ in range(2))
    opt, unscaled = optim.Adam([param]), optim.Adam([twin])
    opt.loss_scaling(**case["args"])
    step = jit(lambda grad: opt.minimize((param * grad).sum()))
    for grad, scale in zip(golden[case["grads"]], case["scale_after_step"], strict=True):
        step(sf.to_tensor(grad))
        if np.isfinite(grad).all():
            twin.grad = sf.to_tensor(grad)
            unscaled.step()
            assert_allclose(param.grad, grad, 1e-15)
        assert opt.loss_scale == pytest.approx(scale, 1e-14)
        assert_allclose(param, twin, 1e-13)
    assert len(cache.graphs) == cache.translate_count <= 1


@overflows
@pytest.mark.parametrize("name", NAMES)
def test_a_step_that_overflows_changes_nothing(jit, cache, name):
    a, b = (nn.Parameter(sf.ones(2, dtype)) for dtype in (np.float32, np.float16))
    opt = getattr(optim, name)([{"params": [a]}, {"params": [b]}], lr=0.1, weight_decay=0.1)
    opt.loss_scaling(scale=10.0 if NAMES.index(name) % 2 else None)
    step = jit(lambda x: opt.minimize((a + b * x).sum(), clip_value=1.0))
    for value, is_skipped in (1, False), (6e4, True), (np.inf, True), (np.nan, True), (1, False):
        before = snapshot(opt)
        step(sf.full(2, value, np.float16))
        assert all(map(np.array_equal, snapshot(opt), before)) == is_skipped
    assert cache.translate_count <= 1


@overflows
def test_the_dynamic_scale_stays_in_its_range(jit):
    param = nn.Parameter([0.0])
    opt = optim.SGD([param])
    assert opt.loss_scale == 1
    opt.loss_scaling()
    step = jit(lambda x: opt.minimize(param * x))
    for value, limit in (1.0, 65504), (np.inf, 1):
        for _ in range(18):
            step(sf.full(1, value))
        assert opt.loss_scale == limit


@pytest.mark.parametrize(("scale", "expected"), [(None, 0), (1000.3, -(2.0**-26) * 1e6)])
def test_scaling_rescues_gradients_too_small_for_float16(jit, scale, expected):
    param = nn.Parameter(sf.zeros((), np.float16))
    opt = optim.SGD([param], lr=1e6)
    if scale:
        opt.loss_scaling(scale=scale)
    jit(lambda: opt.minimize(param * 2.0**-13 * 2.0**-13))()
    assert param.item() == pytest.approx(expected, 2e-3)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_minimize_clips_the_unscaled_gradient(jit, dtype):
    param = nn.Parameter(sf.zeros(2, dtype))
    param.grad = sf.ones(2, dtype)
    opt = optim.SGD([param], lr=1)
    opt.loss_scaling(scale=128.0)
    jit(lambda x: opt.minimize((param * x).sum(), max_norm=2.5))(sf.to_tensor([3, 4], dtype))
    assert_allclose([param.grad, -param], [[1.5, 2]] * 2, 1e-6)


@pytest.mark.parametrize("wrap", [MODES["eager"], sf.to_static], ids=MODES)
def test_scaling_is_never_silently_skipped(cache, wrap):
    param = nn.Parameter(sf.ones(1, np.float16))
    opt = optim.SGD([param], lr=1)
    step = wrap(lambda: (opt.zero_grad(), param.sum().backward(), opt.step()))
    step()
    opt.loss_scaling(scale=1e5)
    with pytest.raises(RuntimeError, match="minimize"):
        step()
    with pytest.raises(ValueError, match="on every step"):
        opt.minimize(param.sum())
    assert param.item() == 0


# Saving


class Training:
    def __init__(self, jit, name, dtype):
        self.model = nn.Linear(3, 2, dtype=dtype)
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], "lr": 0.02}]
        self.opt = getattr(optim, name)(groups, **({"momentum": 0.9} if name == "SGD" else {}))
        self.schedule = SCHEDULES["sequence"](schedules, self.opt)
        self.parts = {"model": self.model, "opt": self.opt, "schedule": self.schedule}
        self.step = jit(self.step)

    def step(self, size):
        x = sf.randn((4, 3), self.model.weight.dtype) * size
        self.opt.minimize((self.model(x) ** 2).mean())

    def run(self, sizes):
        for size in sizes:
            self.step(sf.to_tensor(size, self.model.weight.dtype))
            self.schedule.step()


@overflows
@pytest.mark.parametrize(("name", "dtype"), list(zip(NAMES, [*TOLERANCES] * 4)))
def test_training_that_is_resumed_equals_training_that_never_stopped(
    jit, cache, tmp_path, name, dtype
):
    sf.seed(0)
    whole = Training(jit, name, dtype)
    whole.opt.loss_scaling(interval=3)
    whole.run([1, 1, 1, np.inf, 1])
    state = {key: part.state_dict() for key, part in whole.parts.items()}
    sf.save({**state, "rng": sf.get_rng_state()}, tmp_path / "checkpoint")
    whole.run([1] * 5)

    resumed, state = Training(jit, name, dtype), sf.load(tmp_path / "checkpoint")
    for key, part in resumed.parts.items():
        part.load_state_dict(state[key])
    sf.set_rng_state(state["rng"])
    resumed.run([1] * 5)
    for actual, expected in zip(snapshot(resumed.opt), snapshot(whole.opt), strict=True):
        assert np.isfinite(actual).all()
        assert_array_equal(actual, expected, strict=True)
    assert resumed.opt.loss_scale == whole.opt.loss_scale > 1
    assert cache.translate_count <= 1


def test_a_compiled_step_follows_state_that_is_loaded_later(cache):
    param = nn.Parameter([0.0])
    opt = optim.SGD([param], lr=1, momentum=0.5)
    step, start = MODES["compiled"](lambda: opt.minimize(param.sum())), opt.state_dict()
    start = copy.deepcopy(start)
    for _ in range(2):
        step()
        opt.load_state_dict(start)
    assert param.item() == -2 and cache.translate_count == 1
    assert start["state"][0]["momentum_buffer"].item() == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda p: optim.SGD([p(2), p(3)], 5), "'betas' is missing"),
        (lambda p: optim.Adam([p(2)], 5), r"have \[1\] parameters, and these have \[2\]"),
        (lambda p: optim.Adam([p(2), p(4)], 5), r"state.1.exp_avg has shape \(4,\), but needs"),
        (lambda p: nn.Linear(1, 1), "'param_groups' is missing"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(other, message):
    params = [nn.Parameter(sf.ones(size)) for size in (2, 3)]
    opt = optim.Adam(params)
    opt.minimize(params[0].sum() + params[1].sum())
    before = snapshot(opt)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(other(sf.ones).state_dict())
    assert all(map(np.array_equal, snapshot(opt), before)) and opt.param_groups[0]["lr"] == 1e-3


def test_the_manuals_steps_have_no_graph_break(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[1] / "docs/training.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert not cache.graph_breaks
