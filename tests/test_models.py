"""The examples: two public checkpoints against their own libraries, and training from scratch."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stillframe as sf

EXAMPLES = Path(__file__).parent.parent / "examples"


def example(name, *needs):
    for package in needs:
        pytest.importorskip(package)
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def download(module, *files):
    try:
        for file in files:
            module.hf_hub_download(module.MODEL, file)
    except Exception as error:  # the client's errors for a missing network share no base class
        pytest.skip(f"{module.MODEL} cannot be downloaded: {error}")


def run(module, monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, args)])
    module.main()


@pytest.fixture(scope="module")
def gpt2():
    module = example("gpt2", "huggingface_hub", "tokenizers")
    download(module, "config.json", "model.safetensors", "tokenizer.json")
    model = module.load_model()
    module.load_model = lambda: model
    return module


def test_gpt2_gives_the_tokens_of_transformers(gpt2, monkeypatch):
    # GPT-2 needs neither of these optional dependencies, and the checkout has its own `kernels`.
    for package in ("kernels", "torchvision"):
        monkeypatch.setitem(sys.modules, package, None)
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    reference = transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL, use_kernels=False).eval()
    model, tokenizer = gpt2.load_model(), gpt2.load_tokenizer()
    with sf.translation_cache() as cache:
        for text, count in [("The", 12), ("In a village by the sea there lived", 30)]:
            prompt = tokenizer.encode(text).ids
            expected = reference.generate(
                torch.tensor([prompt]), max_new_tokens=count, do_sample=False
            )
            assert prompt + list(gpt2.generate(model, prompt, count)) == expected[0].tolist()
        # The last place of the context needs no translation of its own.
        gpt2.decode(model, sf.to_tensor([0]), model.context - 2)
        assert cache.translate_count <= 3 and not cache.graph_breaks
    with torch.no_grad():
        scores = reference(torch.tensor([prompt])).logits[:, -1]
    assert_allclose(model(sf.to_tensor(prompt), 0), scores, rtol=0, atol=1e-3)


def test_gpt2_from_the_command_line(gpt2, monkeypatch, capsys):
    run(gpt2, monkeypatch, "--prompt", "Hello, my name", "--tokens", 1)
    text, rate = capsys.readouterr().out.splitlines()
    assert text == "Hello, my name is" and rate.endswith("tokens a second")
    with pytest.raises(SystemExit):
        run(gpt2, monkeypatch, "--tokens", 1024)
    assert "exceed the model's context of 1024" in capsys.readouterr().err


@pytest.fixture
def resnet():
    return example("resnet", "huggingface_hub", "PIL")


@pytest.fixture
def picture(resnet, tmp_path):
    download(resnet, "config.json", "model.safetensors")
    coarse = np.random.default_rng(0).integers(256, size=(12, 17, 3), dtype=np.uint8)
    resnet.Image.fromarray(coarse).resize((401, 300)).save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def resnet_in_torch(ops, state, x):
    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        statistics = (
            state[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")
        )
        return ops.batch_norm(
            ops.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics
        )

    x = ops.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in "1234" for block in "01"):
        stride = 2 if f"{at}.downsample.0.weight" in state else 1
        shortcut = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x
        x = unit(x, f"{at}.conv1", f"{at}.bn1", stride).relu()
        x = (unit(x, f"{at}.conv2", f"{at}.bn2") + shortcut).relu()
    return ops.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def test_resnet_gives_the_logits_of_pytorch(resnet, picture):
    torch = pytest.importorskip("torch")
    load_file = pytest.importorskip("safetensors.torch").load_file
    state = load_file(resnet.hf_hub_download(resnet.MODEL, "model.safetensors"))
    model, image = resnet.load_model(), resnet.load_image(picture)
    expected = resnet_in_torch(torch.nn.functional, state, torch.tensor(image.numpy()))
    for classify in (model, sf.to_static(model, full_graph=True)):
        assert_allclose(classify(image), expected, rtol=0, atol=1e-3)


def test_resnet_prepares_and_classifies_as_timm_does(resnet, picture):
    try:
        timm = importlib.import_module("timm")
    except (ImportError, RuntimeError) as error:  # the latter: torchvision is for another torch
        pytest.skip(f"timm cannot be imported: {error}")
    reference = timm.create_model(f"hf_hub:{resnet.MODEL}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    with resnet.Image.open(picture) as image:
        expected = reference(prepare(image)[None]).detach()
    assert_allclose(resnet.load_model()(resnet.load_image(picture)), expected, rtol=0, atol=1e-3)


def test_resnet_says_when_a_file_is_no_image(resnet, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(resnet, monkeypatch, __file__)
    assert "cannot read the image" in capsys.readouterr().err


def test_the_character_transformer_learns(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    with sf.translation_cache() as cache:
        module = example("train_char_transformer")
        run(module, monkeypatch, tmp_path / "text", "--steps", 60, "--sample", 10)
        assert cache.translate_count == 2  # one to train and one to sample
    first, last, _ = capsys.readouterr().out.splitlines()
    assert float(first.split()[-1]) > 3 and float(last.split()[-1]) < 0.5
