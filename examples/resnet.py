"""Classify an image with ResNet-18, compiled as one graph.

The layers have the names that timm's checkpoint uses, so it loads as it is.
The weights come from the Hugging Face hub: pip install huggingface_hub pillow
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn

MODEL = "timm/resnet18.a1_in1k"
# How the checkpoint's own configuration prepares an image.
SIDE, RESIZED = 224, 235
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Layer):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Layer = nn.Identity()
        if stride != 1 or inputs != outputs:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Any) -> Any:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(change + self.downsample(x))


class ResNet18(nn.Layer):
    def __init__(self, classes: int = 1000) -> None:
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, images: Any) -> Any:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(images))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.flatten(F.global_average_pooling(x), 1))


def load_model() -> ResNet18:
    model = ResNet18()
    model.load_state_dict(sf.load(hf_hub_download(MODEL, "model.safetensors")))
    return model.requires_grad_(False).eval()


def load_image(path: str) -> sf.Tensor:
    """The middle of the picture, as a batch of one."""
    with Image.open(path) as file:
        image = file.convert("RGB")
    width, height = (side * RESIZED // min(image.size) for side in image.size)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(image.crop((left, top, left + SIDE, top + SIDE))) / 255
    return sf.to_tensor(((pixels - MEAN) / STD).transpose(2, 0, 1)[None].copy(), sf.float32)


def class_names() -> dict[int, str]:
    """The checkpoint has no names for ImageNet's classes, but timm has, if it is installed."""
    timm = importlib.util.find_spec("timm")  # importing it would import PyTorch
    if timm is None or timm.origin is None:
        return {}
    folder = Path(timm.origin).parent / "data" / "_info"
    try:
        synsets = (folder / "imagenet_synsets.txt").read_text("utf-8").split()
        lines = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    except OSError:
        return {}
    lemmas = dict(line.split("\t") for line in lines)
    return {index: lemmas[synset] for index, synset in enumerate(synsets)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify an image with ResNet-18.")
    parser.add_argument("image", metavar="IMAGE")
    args = parser.parse_args()
    try:
        image = load_image(args.image)
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    classify = sf.to_static(load_model(), full_graph=True)
    chances, names = F.softmax(classify(image))[0].numpy(), class_names()
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  class {index:3}  {names.get(index, '')}".rstrip())


if __name__ == "__main__":
    main()
