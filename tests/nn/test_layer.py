import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def value_and_grad(function, x):
    leaf = sf.to_tensor(x, requires_grad=True)
    out = function(leaf)
    out.sum().backward()
    return out.numpy(), leaf.grad.numpy()


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2, bias=False))


def snapshot(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


class Nested(nn.Layer):
    def __init__(self):  # no super().__init__(), on purpose
        self.blocks = [nn.Linear(2, 2, bias=False), {"gate": nn.Linear(2, 2, bias=False)}]
        self.scale = nn.Parameter([1.0])
        self.tied = self.blocks[0]
        self.constant = sf.ones(2)
        self.blocks[0].owner = self


def test_a_parameter_is_a_leaf_with_its_own_memory():
    source = sf.ones(2, requires_grad=True) * 2
    parameter = nn.Parameter(source)
    source[...] = 0
    assert parameter.requires_grad and parameter.grad_fn is None
    assert parameter.tolist() == [2, 2]
    assert type(parameter * 2) is sf.Tensor
    assert not nn.Parameter([1.0], requires_grad=False).requires_grad
    with pytest.raises(TypeError, match="floating"):
        nn.Parameter([1])


def test_an_integer_parameter_can_be_saved_for_backward():
    x = sf.ones(3, requires_grad=True)
    (x[nn.Parameter([0, 0], requires_grad=False)]).sum().backward()
    assert x.grad.tolist() == [2, 0, 0]


def test_parameters_are_found_in_containers_and_listed_once():
    model = Nested()
    names = ["scale", "blocks.0.weight", "blocks.1.gate.weight"]
    assert [name for name, _ in model.named_parameters()] == names
    assert next(model.parameters()) is model.scale
    assert list(model.state_dict()) == [*names, "tied.weight"]
    assert list(model.children()) == [model.tied, model.blocks[1]["gate"]]
    assert "(owner): ..." in repr(model)


def test_train_and_eval_reach_every_layer():
    model = nn.Sequential(mlp())
    assert model.training and model[0][1].training
    assert model.eval() is model
    assert not model.training and not model[0][1].training
    assert model.train()[0][1].training


def test_zero_grad():
    model = mlp()
    model(sf.ones((1, 3))).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_to_keeps_the_parameters():
    model = mlp()
    weight = model[0].weight
    assert model.to("cpu") is model and model[0].weight is weight
    with pytest.raises(ValueError, match="unknown device"):
        model.to("gpu")


def test_to_casts_what_is_floating_and_compiled_code_follows():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    compiled, weight = sf.to_static(model, full_graph=True), model[0].weight
    compiled(sf.randn((4, 3))).sum().backward()
    assert model.to(np.float64)[0].weight is weight and weight.grad.dtype == np.float64
    assert [each.dtype for each in model.buffers()] == [np.float64, np.float64, np.int64]
    assert compiled(sf.randn((4, 3))).dtype == np.float64
    assert model[1].num_batches_tracked.item() == 2
    with pytest.raises(TypeError, match="floating"):
        model.to(np.int32)


def test_buffers_are_state_but_not_parameters():
    model = nn.Sequential(nn.Layer())
    model[0].register_buffer("count", sf.zeros(1))
    model[0].register_buffer("scratch", sf.zeros(1), persistent=False)
    model[0].count = model[0].count + 1
    assert snapshot(model) == {"0.count": [1]} and not list(model.parameters())
    assert [name for name, _ in model.named_buffers()] == ["0.count", "0.scratch"]
    model.load_state_dict({"0.count": np.array([5.0])})
    assert model[0].count.item() == 5 and not list(nn.Layer().buffers())


def test_apply_visits_inner_layers_first_and_freezing_reaches_them():
    model, seen = nn.Sequential(mlp()), []
    assert model.apply(seen.append) is model and seen == [*model[0], model[0], model]
    assert not any(each.requires_grad for each in model.requires_grad_(False).parameters())


def test_layer_list():
    layers = nn.LayerList([nn.ReLU()]).append(nn.Tanh())
    layers[-1] = nn.Linear(2, 2, bias=False)
    assert len(layers) == 2 and list(layers[1:]) == [layers[1]]
    assert list(layers.state_dict()) == ["1.weight"]
    with pytest.raises(TypeError, match="holds layers"):
        layers.append(np.tanh)


def test_state_dict_round_trip():
    source, model = mlp(), mlp()
    weight = model[0].weight
    assert list(source.state_dict()) == ["0.weight", "0.bias", "2.weight"]
    model.load_state_dict(source.state_dict())
    assert snapshot(model) == snapshot(source)
    assert model[0].weight is weight and weight.requires_grad


def test_load_state_dict_casts_arrays_and_reports_keys_when_not_strict():
    model = nn.Linear(2, 1)
    keys = model.load_state_dict({"bias": np.array([3.0]), "other": 1}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight"], ["other"])
    assert model.bias.tolist() == [3] and model.bias.dtype == np.float32


def test_load_state_dict_can_swap_the_models_own_values():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    before, state = snapshot(model), model.state_dict()
    model.load_state_dict({"0.weight": state["1.weight"], "1.weight": state["0.weight"]})
    assert snapshot(model) == {"0.weight": before["1.weight"], "1.weight": before["0.weight"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("2.weight"), "2.weight is missing"),
        (lambda state: state.update(extra=sf.ones(1)), "extra is not a parameter"),
        (lambda state: state.update({"2.weight": sf.ones(4)}), r"\(4,\), but needs \(2, 4\)"),
        (lambda state: state.update({"2.weight": "text"}), "2.weight is not an array"),
    ],
)
def test_a_failed_load_changes_nothing(change, message):
    model, state = mlp(), mlp().state_dict()
    before = snapshot(model)
    change(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert snapshot(model) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_is_independent(clone):
    model = mlp()
    twin = clone(model)
    twin(sf.ones((1, 3))).sum().backward()
    assert snapshot(twin) == snapshot(model)
    assert twin[0].weight.grad is not None and model[0].weight.grad is None


def test_repr():
    assert repr(nn.Sequential(nn.Sequential(nn.Linear(3, 4)), nn.Tanh())) == (
        "Sequential(\n"
        "  (0): Sequential(\n"
        "    (0): Linear(in_features=3, out_features=4, bias=True)\n"
        "  )\n"
        "  (1): Tanh()\n"
        ")"
    )


def test_misuse_is_explained():
    with pytest.raises(NotImplementedError, match="Nested does not define forward"):
        Nested()(1)
    for argument in ([nn.ReLU()], nn.ReLU):
        with pytest.raises(TypeError, match="separate arguments"):
            nn.Sequential(argument)


def test_sequential_is_a_sequence_that_applies_its_items_in_order():
    model = nn.Sequential(nn.Tanh(), np.negative, nn.Sigmoid())
    x = normal(4)
    assert len(model) == 3 and list(model)[1] is np.negative
    assert_allclose(model(x), 1 / (1 + np.exp(np.tanh(x))))
    assert_allclose(model[:2](x), -np.tanh(x))


def test_linear_initialisation():
    sf.seed(0)
    layer = nn.Linear(100, 50)
    assert (layer.weight.shape, layer.bias.shape) == ((50, 100), (50,))
    assert layer.weight.dtype == np.float32
    assert -0.1 <= layer.weight.min() < -0.099 and 0.099 < layer.weight.max() <= 0.1
    sf.seed(0)
    assert snapshot(nn.Linear(100, 50)) == snapshot(layer)


@pytest.mark.parametrize("batch", [(), (5,), (2, 5)])
def test_linear(batch):
    layer, x = nn.Linear(3, 2, dtype=np.float64), normal(*batch, 3)
    weight, rows = layer.weight.numpy(), x.reshape(-1, 3)
    out, grad = value_and_grad(layer, x)
    assert_allclose(out, x @ weight.T + layer.bias.numpy())
    assert_allclose(grad, np.broadcast_to(weight.sum(0), x.shape))
    assert_allclose(layer.weight.grad, [rows.sum(0)] * 2)
    assert_allclose(layer.bias.grad, [len(rows)] * 2)


def test_flatten():
    assert nn.Flatten()(sf.ones((2, 3, 4))).shape == (2, 12)
    assert nn.Flatten()(sf.ones((0, 3, 4))).shape == (0, 12)
    assert nn.Flatten(0, -2)(sf.ones((2, 3, 4))).shape == (6, 4)
    with pytest.raises(ValueError, match="cannot flatten"):
        nn.Flatten()(sf.ones(3))


def test_relu():
    out, grad = value_and_grad(F.relu, [-1.0, 0.0, 2.0, np.nan])
    assert_array_equal(out, [0, 0, 2, np.nan])
    assert_array_equal(grad[:3], [0, 0, 1])


@pytest.mark.filterwarnings("error")
def test_sigmoid_is_stable_and_smooth_at_zero():
    x = np.array([-np.inf, -1e4, -50, -1, 0, 1, 50, 1e4, np.inf, np.nan])
    out, grad = value_and_grad(F.sigmoid, x)
    with np.errstate(all="ignore"):
        expected = 1 / (1 + np.exp(-x))
    assert_allclose(out, expected)
    assert_allclose(grad, expected * (1 - expected), atol=1e-15)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_and_log_softmax(axis):
    x = normal(2, 3, 4)
    probabilities = softmax(x, axis)
    out, grad = value_and_grad(lambda t: F.log_softmax(t, axis), x + 1e4)
    assert_allclose(out, np.log(probabilities))
    assert_allclose(grad, 1 - x.shape[axis] * probabilities)
    out, grad = value_and_grad(lambda t: F.softmax(t, axis) * x, x + 1e4)
    assert_allclose(out, probabilities * x)
    assert_allclose(grad, probabilities * (x - out.sum(axis, keepdims=True)))


@pytest.mark.parametrize("shape", [(4,), (5, 4), (5, 4, 3)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, np.array([1.0, 2.0, 0.5, 3.0])])
def test_cross_entropy(shape, reduction, weight):
    x, axis = normal(*shape), min(1, len(shape) - 1)
    labels = np.array(np.random.default_rng(1).integers(4, size=shape[:axis] + shape[axis + 1 :]))
    hot = np.moveaxis(np.eye(4)[labels] * (1 if weight is None else weight), -1, axis)
    if axis:
        labels[1], hot[1] = -100, 0
    losses = -(hot * np.log(softmax(x, axis))).sum(axis)
    scale = 1 / hot.sum() if reduction == "mean" else 1
    out, grad = value_and_grad(
        lambda t: F.cross_entropy(t, sf.to_tensor(labels), weight, reduction=reduction), x
    )
    assert_allclose(out, losses if reduction == "none" else losses.sum() * scale)
    assert_allclose(grad, (softmax(x, axis) * hot.sum(axis, keepdims=True) - hot) * scale)


def test_cross_entropy_with_masked_classes_and_nan():
    out, grad = value_and_grad(lambda t: F.cross_entropy(t, np.array([1])), [[-np.inf, 0.0, 0.0]])
    assert_allclose(out, np.log(2))
    assert_allclose(grad, [[0, -0.5, 0.5]])
    assert np.isnan(F.cross_entropy(sf.to_tensor([[np.nan, 0.0]]), np.array([1])))


@pytest.mark.parametrize("convert", [np.array, sf.to_tensor])
@pytest.mark.parametrize("label", [3, -1, -3, -99])
def test_a_label_out_of_range_is_an_index_error(convert, label):
    with pytest.raises(IndexError):
        F.cross_entropy(convert(normal(2, 3)), convert([0, label]))


def test_losses_reject_targets_that_do_not_fit():
    x = sf.zeros((2, 3))
    with pytest.raises(TypeError, match="integers"):
        F.nll_loss(x, sf.zeros(2))
    with pytest.raises(ValueError, match="do not fit"):
        F.nll_loss(x, sf.to_tensor([0]))
    with pytest.raises(ValueError, match="for 3 classes"):
        F.nll_loss(x, sf.to_tensor([0, 1]), sf.ones(4))
    with pytest.raises(ValueError, match="target has"):
        F.mse_loss(x, sf.zeros(3))
    with pytest.raises(ValueError, match="reduction"):
        F.mse_loss(x, x, reduction="average")


def test_mse_loss():
    x, y = normal(2, 3), np.ones((2, 3))
    out, grad = value_and_grad(lambda t: F.mse_loss(t, y), x)
    assert_allclose(out, np.mean((x - y) ** 2))
    assert_allclose(grad, 2 * (x - y) / 6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        F.sigmoid,
        F.tanh,
        F.softmax,
        F.log_softmax,
        lambda x: F.linear(x, x),
        lambda x: F.mse_loss(x, -x),
        lambda x: F.cross_entropy(x, np.array([0, 2], np.uint8)),
    ],
)
def test_functions_keep_the_dtype_of_tensors_and_plain_arrays(function, dtype):
    x = normal(2, 3).astype(dtype)
    plain, tensor = function(x), function(sf.to_tensor(x))
    assert isinstance(plain, np.ndarray | np.generic) and isinstance(tensor, sf.Tensor)
    assert plain.dtype == tensor.dtype == dtype
    assert_allclose(tensor, plain, rtol=4 * np.finfo(dtype).eps)


def test_going_back_to_training_needs_no_new_translation():
    model, x = nn.Sequential(nn.Dropout(1.0)), sf.ones(2)
    with sf.translation_cache() as cache:
        run = sf.to_static(model, full_graph=True)
        assert not run(x).any() and run.eval()(x).all() and not run.train()(x).any()
    assert cache.translate_count == 2


def test_a_compiled_function_can_switch_the_mode():
    model = nn.Sequential(nn.Dropout(1.0))
    both = sf.to_static(lambda x: (model.eval()(x), model.train()(x)), full_graph=True)
    for mode in (True, False, True):
        model.train(mode)
        kept, dropped = both(sf.ones(2))
        assert kept.all() and not dropped.any() and model.training and model[0].training


def test_load_state_dict_takes_no_path():
    with pytest.raises(TypeError, match=r"load\(path\).*not a str"):
        mlp().load_state_dict("model.safetensors")
