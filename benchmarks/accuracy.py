"""The error of a gradient in bfloat16, on made-up inputs and on a real model's activations.

    python benchmarks/accuracy.py [--of q] [--pretrained HuggingFaceTB/SmolLM2-135M-Instruct]

Each figure is the relative L2 error against dense attention in float64 on the same inputs.
"""

import argparse
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import contenders
import levattn
import peaked
from levattn.problem import arguments, oracle
from workloads import Workload

Call = tuple[dict[str, np.ndarray], np.ndarray]

LAYERS = (0, 11, 25)


def activations(name: str, length: int = 1024) -> Iterator[tuple[str, Call]]:
    """What some layers attend on, as the model reads Python source. The cotangent is random."""
    os.environ.setdefault("MARIN_PREFIX", "runs")  # or Levanter asks a cloud's metadata server
    os.environ["WANDB_MODE"] = "disabled"
    import haliax as hax
    from levanter.layers.attention import AttentionMask
    from levanter.models.llama import LlamaConfig
    from levanter.trainer import TrainerConfig

    found: list[Any] = []
    normalise = arguments.normalise

    def record(*arrays: jax.Array, **options: Any) -> Any:
        if arrays[0].shape[1] == length:  # not the probe
            jax.debug.callback(lambda *x: found.append(jax.device_get(x)), *arrays, ordered=True)
        return normalise(*arrays, **options)

    levattn.enable()
    converter = LlamaConfig(reference_checkpoint=name).hf_checkpoint_converter()
    tokens = converter.tokenizer.encode(inspect.getsource(argparse))[:length]
    with TrainerConfig().use_device_mesh(), mock.patch.object(arguments, "normalise", record):
        model = converter.load_pretrained(LlamaConfig().model_type, dtype=jnp.float32)
        jax.block_until_ready(
            model.activations(hax.named(jnp.array(tokens), "position"), AttentionMask.causal())
        )
    for layer in LAYERS:
        floats = {n: x.astype(jnp.bfloat16) for n, x in zip("qkv", found[layer], strict=True)}
        d_out = np.random.default_rng(0).standard_normal(floats["q"].shape).astype(jnp.bfloat16)
        yield f"{name.split('/')[-1]}, layer {layer}", (floats, d_out)


def implementations(floats: dict[str, np.ndarray]) -> dict[str, contenders.Attend | None]:
    def ours(floats: Any, _: Any, **options: Any) -> jax.Array:
        return levattn.attention(**floats, causal=True, **options)

    def unfused(floats: Any, _: Any) -> jax.Array:
        q, k, v = (floats[name] for name in "qkv")
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla")

    found: dict[str, contenders.Attend | None] = {
        "flash": functools.partial(ours, backend="flash"),
        "precise": functools.partial(ours, precise_gradients=True),
        "unfused": unfused,
    }
    if jax.default_backend() == "gpu":
        _, length, heads, size = floats["q"].shape
        workload = Workload(1, length, heads, floats["k"].shape[2], size)
        found["cudnn"] = functools.partial(ours, backend="cudnn")
        found["fa3"] = contenders.CONTENDERS["fa3"](workload)
    return found


def errors(of: str, floats: dict[str, np.ndarray], d_out: np.ndarray) -> dict[str, str]:
    wide = {name: x.astype(np.float32) for name, x in floats.items()}
    exact = oracle.evaluate(d_out, **wide, causal=True)[of]
    row = {}
    for name, attend in implementations(floats).items():
        if attend is not None:
            out, gradients = contenders.both_passes(attend)(floats, {}, d_out)
            result = np.asarray({"out": out, **gradients}[of], np.float32)
            row[name] = f"{np.linalg.norm(result - exact) / np.linalg.norm(exact):.2%}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--of", choices=("out", "q", "k", "v"), default="q")
    parser.add_argument(
        "--pretrained", metavar="NAME", help="a Llama to download, of 26 layers or more"
    )
    options = parser.parse_args()
    calls = {name: peaked.draw(name, 2048, jnp.bfloat16) for name in peaked.CHANGES}
    if options.pretrained:
        calls |= activations(options.pretrained)
    rows = [{"input": name, **errors(options.of, *call)} for name, call in calls.items()]
    print(jax.devices()[0].device_kind, tabulate(rows, "keys", "github", missingval="-"), sep="\n")


if __name__ == "__main__":
    main()
