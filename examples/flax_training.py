"""Trains a small Flax NNX language model on Python's own source, with levattn or Flax's attention.

python examples/flax_training.py
python examples/flax_training.py --attention flax --length 4096
"""

import argparse
import inspect
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import levattn

WIDTH, HEADS, LAYERS, BATCH = 128, 2, 2, 4
ATTENTION = {"levattn": levattn.flax_attention, "flax": nnx.dot_product_attention}


class Model(nnx.Module):
    def __init__(self, attention: str, rngs: nnx.Rngs) -> None:
        options = {"attention_fn": ATTENTION[attention], "dtype": jnp.bfloat16, "decode": False}
        self.embed = nnx.Embed(256, WIDTH, rngs=rngs)
        self.layers = nnx.List(
            [nnx.MultiHeadAttention(HEADS, WIDTH, rngs=rngs, **options) for _ in range(LAYERS)]
        )
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for layer in self.layers:
            x += layer(jax.nn.standardize(x), is_causal=True)
        return self.head(x)


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, rows: jax.Array) -> jax.Array:
    def loss(model: Model) -> jax.Array:
        logits = model(rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--attention", choices=ATTENTION, default="levattn")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    text = np.frombuffer(inspect.getsource(argparse).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, options.length + 1)
    model, random = Model(options.attention, nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for number in range(options.steps):
        rows, start = windows[random.integers(len(windows), size=BATCH)], time.perf_counter()
        loss = float(step(model, optimizer, rows))
        print(f"step {number}: loss {loss:.3f}, {1000 * (time.perf_counter() - start):.1f} ms")


if __name__ == "__main__":
    main()
