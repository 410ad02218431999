"""Continue a text with DistilGPT2, greedily, one compiled step for each token.

The keys and values of earlier tokens lie in a cache that is allocated once. Each step writes at
its own position, which becomes an input of the graph, so a longer text needs no more translations.
The weights come from the Hugging Face hub: pip install huggingface_hub tokenizers
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn

MODEL = "distilbert/distilgpt2"
WARM_UP = 4  # tokens that are not timed: they include the prompt and the translations


class Projection(nn.Layer):
    """A Linear with the weight as the checkpoint has it, (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = nn.Parameter(sf.zeros((inputs, outputs)))
        self.bias = nn.Parameter(sf.zeros(outputs))

    def forward(self, x: Any) -> Any:
        return x @ self.weight + self.bias


class Attention(nn.Layer):
    def __init__(self, width: int, heads: int, context: int) -> None:
        self.heads = heads
        self.c_attn, self.c_proj = Projection(width, 3 * width), Projection(width, width)
        self.keys, self.values = (sf.zeros((heads, context, width // heads)) for _ in range(2))

    def forward(self, x: Any, start: int) -> Any:
        count, stop = len(x), start + len(x)
        query, key, value = self.c_attn(x).reshape(count, 3, self.heads, -1).transpose(1, 2, 0, 3)
        self.keys[:, start:stop], self.values[:, start:stop] = key, value
        # The prompt comes at once, from position 0. After it one token may see all before it.
        mixed = F.scaled_dot_product_attention(
            query, self.keys[:, :stop], self.values[:, :stop], is_causal=count > 1
        )
        return self.c_proj(mixed.transpose(1, 0, 2).reshape(x.shape))


class FeedForward(nn.Layer):
    def __init__(self, width: int) -> None:
        self.c_fc, self.c_proj = Projection(width, 4 * width), Projection(4 * width, width)

    def forward(self, x: Any) -> Any:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Layer):
    def __init__(self, width: int, heads: int, context: int, eps: float) -> None:
        self.ln_1, self.attn = nn.LayerNorm(width, eps), Attention(width, heads, context)
        self.ln_2, self.mlp = nn.LayerNorm(width, eps), FeedForward(width)

    def forward(self, x: Any, start: int) -> Any:
        x = x + self.attn(self.ln_1(x), start)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Layer):
    def __init__(self, config: dict[str, Any]) -> None:
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.context, self.end_of_text = config["n_positions"], config["eos_token_id"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(self.context, width)
        self.h = nn.LayerList(
            Block(width, config["n_head"], self.context, eps) for _ in range(config["n_layer"])
        )
        self.ln_f = nn.LayerNorm(width, eps)

    def forward(self, tokens: Any, start: int) -> Any:
        """The scores for what follows `tokens`, the first of which is at position `start`."""
        x = self.wte(tokens) + self.wpe.weight[start : start + len(tokens)]
        for block in self.h:
            x = block(x, start)
        return F.linear(self.ln_f(x[-1:]), self.wte.weight)


def load_model() -> GPT2:
    model = GPT2(json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text()))
    state = sf.load(hf_hub_download(MODEL, "model.safetensors"))
    model.load_state_dict(
        {
            name.removeprefix("transformer."): value
            for name, value in state.items()
            if not name.endswith(".attn.bias")  # a stored causal mask
        }
    )
    return model.requires_grad_(False).eval()


def load_tokenizer() -> Any:
    tokenizer: Any = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    # From tokenizers 1.0 on, only a compiled one encodes and decodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def next_token(model: GPT2, tokens: Any, start: int) -> Any:
    return np.argmax(model(tokens, start), -1)


decode = sf.to_static(next_token, full_graph=True)


def check_length(model: GPT2, prompt: list[int], count: int) -> None:
    if count < 1:
        raise ValueError(f"the number of tokens must be at least 1, not {count}")
    if len(prompt) + count > model.context:
        raise ValueError(
            f"{len(prompt)} tokens of prompt and {count} new ones "
            f"exceed the model's context of {model.context}"
        )


def generate(model: GPT2, prompt: list[int], count: int) -> Iterator[int]:
    """Up to `count` tokens. The end-of-text token is the last, if it comes."""
    check_length(model, prompt, count)
    token = next_token(model, sf.to_tensor(prompt), 0)  # runs once, so compiling would not pay
    yield token.item()
    for position in range(len(prompt), len(prompt) + count - 1):
        if token.item() == model.end_of_text:
            return
        token = decode(model, token, position)
        yield token.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with DistilGPT2.")
    parser.add_argument("--prompt", default="The meaning of life is", metavar="TEXT")
    parser.add_argument("--tokens", type=int, default=40, metavar="N", help="how many to add")
    args = parser.parse_args()
    model, tokenizer = load_model(), load_tokenizer()
    prompt = tokenizer.encode(args.prompt).ids or [model.end_of_text]
    try:
        check_length(model, prompt, args.tokens)
    except ValueError as error:
        parser.error(str(error))

    tokens, clock = [], [time.perf_counter()]
    for token in generate(model, prompt, args.tokens):
        tokens.append(token)
        clock.append(time.perf_counter())
    print(tokenizer.decode(prompt + tokens))
    skipped = WARM_UP if len(tokens) > WARM_UP else 0
    rate = (len(tokens) - skipped) / (clock[-1] - clock[skipped])
    note = f" (after {clock[skipped] - clock[0]:.1f} s for the first {skipped})" if skipped else ""
    print(f"{rate:.1f} tokens a second{note}")


if __name__ == "__main__":
    main()
