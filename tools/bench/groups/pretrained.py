"""Two public checkpoints, run by the code in `examples/`."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.peers import Unavailable, compile_for, load, pytorch, stillframe
from tools.bench.row import OURS, TRANSFORMERS, Call, Row, Settings, Setups

PROMPT = "In a village by the sea there lived"
RESNET_FLOPS = 2 * 1_814_073_344  # of the convolutions and the classifier, for one image


def _example(name: str, *files: str) -> Any:
    load("torch")  # without the peer there is nothing to check against
    example = load(f"examples.{name}")
    try:
        for file in ("model.safetensors", *files):
            example.hf_hub_download(example.MODEL, file)
    except Exception as error:  # the client's errors for a missing network share no base class
        reason = f"unavailable: cannot download {example.MODEL} ({type(error).__name__})"
        raise Unavailable(reason) from error
    return example


def _gpt2(system: str, count: int, dtype: str) -> Call:
    # GPT-2 needs neither of these optional dependencies, and the checkout has its own `kernels`.
    for package in ("kernels", "torchvision"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    transformers, example = load("transformers"), _example("gpt2", "config.json", "tokenizer.json")
    prompt = example.load_tokenizer().encode(PROMPT).ids
    if system == OURS:
        model = example.load_model().to(getattr(sf, dtype))
        return lambda: np.array(list(example.generate(model, prompt, count)))
    torch = load("torch")
    model = transformers.GPT2LMHeadModel.from_pretrained(
        example.MODEL, dtype=getattr(torch, dtype), use_kernels=False
    )
    tokens = torch.tensor([prompt])
    generate = partial(
        torch.inference_mode()(model.eval().generate),
        attention_mask=torch.ones_like(tokens),
        pad_token_id=model.config.eos_token_id,
        max_new_tokens=count,
        do_sample=False,
        use_cache=True,
    )
    return lambda: generate(tokens)[0, len(prompt) :]


def _resnet_in_torch(ours: Any) -> Any:
    """The same network, with channels last and each batch norm folded into its convolution."""
    torch, nn = pytorch().top, pytorch().nn

    def tensors(layer: Any, *names: str) -> list[Any]:
        return [torch.tensor(getattr(layer, name).numpy()) for name in names]

    def folded(conv: Any, norm: Any, stride: int = 1) -> Any:
        (weight,), (outputs, inputs, side, _) = tensors(conv, "weight"), conv.weight.shape
        mean, var, gain, bias = tensors(norm, "running_mean", "running_var", "weight", "bias")
        layer = nn.Conv2d(inputs, outputs, side, stride, side // 2)
        layer.weight, layer.bias = nn.utils.fuse_conv_bn_weights(
            weight, None, mean, var, norm.eps, gain, bias
        )
        return layer

    class Block(nn.Module):  # type: ignore[name-defined,misc]
        def __init__(self, block: Any) -> None:
            super().__init__()
            halves = not isinstance(block.downsample, sf.nn.Identity)
            self.first = folded(block.conv1, block.bn1, 1 + halves)
            self.second = folded(block.conv2, block.bn2)
            self.shortcut = folded(*block.downsample, stride=2) if halves else nn.Identity()  # type: ignore[misc]

        def forward(self, x: Any) -> Any:
            return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()

    head = nn.Linear(*reversed(ours.fc.weight.shape))
    head.weight, head.bias = map(nn.Parameter, tensors(ours.fc, "weight", "bias"))
    model = nn.Sequential(
        *(folded(ours.conv1, ours.bn1, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *map(Block, (*ours.layer1, *ours.layer2, *ours.layer3, *ours.layer4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head),
    )
    return model.eval().to(memory_format=torch.channels_last)


def _resnet(system: str, batch: int, dtype: str) -> Call:
    example = _example("resnet")
    model = example.load_model().to(getattr(sf, dtype))
    shape = (batch, 3, example.SIDE, example.SIDE)
    images = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    if system == OURS:
        return partial(sf.to_static(model), stillframe().tensor(images))
    torch = pytorch().top
    # Weights become constants, packed once. This acts only where gradients are off.
    load("torch._inductor.config").freezing = True
    classify = torch.inference_mode()(compile_for(system, _resnet_in_torch(model)))
    return partial(classify, torch.tensor(images).contiguous(memory_format=torch.channels_last))


def rows(settings: Settings) -> Iterator[Row]:
    count = settings.size(40)
    setups: Setups = {
        system: partial(_gpt2, system, count, settings.dtype) for system in (OURS, TRANSFORMERS)
    }
    yield Row("gpt2", f"DistilGPT2 reads a prompt and adds {count} tokens, greedily", setups)
    for name, batch in (("resnet-single", 1), ("resnet-batch", settings.size(16))):
        setups = {
            system: partial(_resnet, system, batch, settings.dtype)
            for system in (OURS, *settings.torch_systems)
        }
        yield Row(name, f"ResNet-18 inference, batch {batch}", setups, flops=batch * RESNET_FLOPS)
