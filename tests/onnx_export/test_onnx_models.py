"""The layers of real networks, and ResNet-18 and GPT-2 with their published weights."""

import importlib

import numpy as np
import pytest

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn
from tests.onnx_export.running import Exported


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_convolution_and_pooling(tmp_path, dtype):
    rng = np.random.default_rng(0)
    first, second = (rng.standard_normal(s).astype(dtype) / 4 for s in [(6, 2, 3, 2), (2, 6, 3, 3)])

    def network(x):
        x = F.gelu(F.conv2d(x, first, stride=(2, 1), padding=2, dilation=(1, 2), groups=2))
        y = F.conv2d(F.max_pool2d(x, 3, stride=2, padding=1), second, padding="same")
        return y, F.avg_pool2d(x, 3, stride=1, padding=1), F.global_average_pooling(y)

    def images(n):
        return sf.to_tensor(rng.standard_normal((n, 4, 9, 8)), dtype)

    model = Exported(tmp_path, network, images(2))
    for n in (1, 3):
        model.check(images(n))


@pytest.mark.parametrize(
    "layer",
    [nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1, True, False)],
    ids=repr,
)
def test_pooling_takes_any_free_size(tmp_path, layer):
    spec = sf.InputSpec((1, 2, None, None))
    model = Exported(tmp_path, layer, spec)
    sf.save_program(layer, tmp_path / "program", spec)
    program = sf.load_program(tmp_path / "program")
    for sizes in [(2, 2), (3, 4), (7, 5), (8, 9)]:
        x = sf.randn((1, 2, *sizes))
        model.check(x)
        np.testing.assert_allclose(program(x).numpy(), layer(x).numpy(), atol=1e-6, strict=True)


def test_a_layer_that_is_training_is_refused(tmp_path):
    network, x = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout()), sf.randn((3, 2, 4, 4))
    with pytest.raises(sf.GraphBreakError, match=r"call eval\(\)"):
        Exported(tmp_path, network, x)
    Exported(tmp_path, network.eval(), x).check(x[:1])


def pretrained(name, *needs):
    for package in ("huggingface_hub", *needs):
        pytest.importorskip(package)
    example = importlib.import_module(f"examples.{name}")
    try:
        for file in ("config.json", "model.safetensors"):
            example.hf_hub_download(example.MODEL, file)
    except Exception as error:  # the client has many kinds for a missing network
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")
    return example.load_model()


def test_resnet18(tmp_path):
    sf.seed(0)
    model = Exported(tmp_path, pretrained("resnet", "PIL"), sf.zeros((2, 3, 224, 224)))
    for n in (1, 3):
        model.check(sf.randn((n, 3, 224, 224)))


def test_gpt2(tmp_path):
    gpt = pretrained("gpt2", "tokenizers")

    def logits(tokens):
        """For a batch of whole texts. The example's own `forward` keeps a cache for one."""
        batch, length = tokens.shape
        x = gpt.wte(tokens) + gpt.wpe.weight[:length]
        for block in gpt.h:
            heads = block.attn.c_attn(block.ln_1(x)).reshape(batch, length, 3, block.attn.heads, -1)
            query, key, value = heads.transpose(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + block.attn.c_proj(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
            x = x + block.mlp(block.ln_2(x))
        return F.linear(gpt.ln_f(x), gpt.wte.weight)

    model = Exported(tmp_path, logits, sf.InputSpec((None, None), "int64"))
    rng = np.random.default_rng(0)
    for shape in (1, 1), (1, 9), (3, 5):
        tokens = sf.to_tensor(rng.integers(0, 50257, shape))
        model.check(tokens)
    np.testing.assert_allclose(model(tokens)[0][0, -1:], gpt(tokens[0], 0).numpy(), rtol=1e-5)
