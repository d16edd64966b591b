"""The errors of the output and gradients in bfloat16, on made-up inputs and a model's activations.

    python benchmarks/accuracy.py [--pretrained HuggingFaceTB/SmolLM2-135M-Instruct]

Each figure is the relative L2 error against dense attention in float64 on the same inputs.
"""

import argparse
import functools
import importlib.util
import inspect
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import levattn
import peaked
import timing
from levattn.problem import arguments, oracle

Call = tuple[dict[str, np.ndarray], np.ndarray]

LAYERS = (0, 11, 25)
RESULTS = {"out": "Output", "q": "dq", "k": "dk", "v": "dv"}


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


def ours(floats: Any, _: Any, **options: Any) -> jax.Array:
    return levattn.attention(**floats, causal=True, **options)


def unfused(floats: Any, _: Any) -> jax.Array:
    q, k, v = (floats[name] for name in "qkv")
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla")


def flash_attention_3(floats: Any, _: Any) -> jax.Array:
    """It has only head size 128. Padding with zeros changes no result."""
    from flash_attn3_jax import flash_mha

    size = floats["q"].shape[3]
    padded = (jnp.pad(floats[name], [(0, 0)] * 3 + [(0, 128 - size)]) for name in "qkv")
    return flash_mha(*padded, softmax_scale=size**-0.5, is_causal=True)[..., :size]


def implementations() -> dict[str, timing.Attend]:
    found: dict[str, timing.Attend] = {
        "flash": functools.partial(ours, backend="flash"),
        "imprecise": functools.partial(ours, backend="flash", precise_gradients=False),
        "unfused": unfused,
    }
    if jax.default_backend() == "gpu":
        found["cudnn"] = functools.partial(ours, backend="cudnn")
        if importlib.util.find_spec("flash_attn3_jax"):
            found["fa3"] = flash_attention_3
    return found


def errors(runs: dict[str, Any], floats: dict[str, np.ndarray], d_out: np.ndarray) -> Any:
    """By result, and then by implementation."""
    wide = {name: x.astype(np.float32) for name, x in floats.items()}
    exact = oracle.evaluate(d_out, **wide, causal=True)
    found: dict[str, dict[str, str]] = {of: {} for of in RESULTS}
    for name, run in runs.items():
        out, gradients = run(floats, {}, d_out)
        for of, result in {"out": out, **gradients}.items():
            error = np.linalg.norm(np.asarray(result, np.float32) - exact[of])
            found[of][name] = f"{error / np.linalg.norm(exact[of]):.3%}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--pretrained", metavar="NAME", help="a Llama to download, of 26 layers or more"
    )
    parser.add_argument(
        "--activations",
        type=Path,
        metavar="FILE",
        help="pickle the model's activations here, or without --pretrained read them from here",
    )
    options = parser.parse_args()
    real = dict(activations(options.pretrained)) if options.pretrained else {}
    if options.activations and real:
        options.activations.write_bytes(pickle.dumps(real))
    elif options.activations:
        real = pickle.loads(options.activations.read_bytes())
    calls = {name: peaked.draw(name, 2048, jnp.bfloat16) for name in peaked.CHANGES} | real
    runs = {name: timing.both_passes(attend) for name, attend in implementations().items()}
    found = {name: errors(runs, *call) for name, call in calls.items()}
    print(jax.devices()[0].device_kind)
    for of, title in RESULTS.items():
        print(
            "",
            tabulate([{title: n, **e[of]} for n, e in found.items()], "keys", "github"),
            sep="\n",
        )


if __name__ == "__main__":
    main()
