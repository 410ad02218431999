"""Train a small transformer to predict the next character of a text file, and sample from it.

The forward pass, dropout, the backward pass and the update are one graph.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim

CONTEXT, WIDTH, HEADS, DEPTH = 32, 64, 4, 2
BATCH_SIZE, DROPOUT = 16, 0.1


class Block(nn.Layer):
    def __init__(self) -> None:
        self.before_attention, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(DROPOUT)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Any) -> Any:
        seen = self.before_attention(x)
        mixed, _ = self.attention(seen, seen, seen, need_weights=False, is_causal=True)
        x = x + self.dropout(mixed)
        return x + self.dropout(self.feed_forward(x))


class Transformer(nn.Layer):
    def __init__(self, characters: int) -> None:
        self.characters = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(sf.randn((CONTEXT, WIDTH)))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, codes: Any) -> Any:
        """(N, L) to the scores of the character after each, (N, L, characters)."""
        return self.head(self.blocks(self.characters(codes) + self.positions[: codes.shape[1]]))


def train(model: Transformer, codes: Any, steps: int, rng: np.random.Generator) -> list[float]:
    """The loss of every step."""
    opt = optim.Adam(model.parameters(), lr=3e-3)

    def step(rows: Any) -> Any:
        opt.zero_grad()
        loss = F.cross_entropy(F.flatten(model(rows[:, :-1]), 0, 1), rows[:, 1:].reshape(-1))
        loss.backward()
        opt.step()
        return loss

    compiled, losses = sf.to_static(step, full_graph=True), []
    for done in range(1, steps + 1):
        starts = rng.integers(len(codes) - CONTEXT, size=(BATCH_SIZE, 1))
        losses.append(compiled(sf.to_tensor(codes[starts + np.arange(CONTEXT + 1)])).item())
        if done in (1, steps) or done % 100 == 0:
            print(f"step {done:5}  loss {np.mean(losses[-20:]):.3f}", flush=True)
    return losses


def sample(model: Transformer, start: Any, count: int, rng: np.random.Generator) -> list[int]:
    codes, predict = list(start), sf.to_static(model.eval(), full_graph=True)
    with sf.no_grad():
        for _ in range(count):
            scores = predict(sf.to_tensor(np.array([codes[-CONTEXT:]])))[0, -1].numpy()
            codes.append(np.argmax(scores + rng.gumbel(size=len(scores))))  # a draw from softmax
    return codes


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a character-level transformer.")
    parser.add_argument("text", type=Path, metavar="FILE", help="a text in UTF-8")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--sample", type=int, default=300, help="characters to write afterwards")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"the text needs more than {CONTEXT} characters, but has {len(text)}")

    alphabet, codes = np.unique([ord(character) for character in text], return_inverse=True)
    sf.seed(0)
    model, rng = Transformer(len(alphabet)), np.random.default_rng(0)
    train(model, codes, args.steps, rng)
    print("".join(map(chr, alphabet[sample(model, codes[:CONTEXT], args.sample, rng)])))


if __name__ == "__main__":
    main()
