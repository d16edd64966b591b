"""Times Levanter's engine on random weights in the shape of Llama 3.2 1B.

    python benchmarks/generation.py flash
    python benchmarks/generation.py ceiling --prompts 16 --prompt-length 2048

With --pretrained it downloads that Llama from the Hugging Face hub instead.
`ceiling` replaces attention by an addition, and so shows what the rest of a step costs. Compiling
takes minutes. To do that side by side and still time alone, start several with one --lock file.
"""

import argparse
import collections
import dataclasses
import fcntl
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kernels
import levattn


def build_model(options: argparse.Namespace, length: int) -> Any:
    import equinox as eqx
    import haliax as hax
    from levanter.models.llama import LlamaConfig

    if options.pretrained:
        config = LlamaConfig(reference_checkpoint=options.pretrained)
        return config.hf_checkpoint_converter().load_pretrained(
            config.model_type, dtype=options.dtype
        )
    sizes = {"hidden_dim": 2048, "intermediate_dim": 8192, "num_heads": 32, "num_kv_heads": 8}
    config = LlamaConfig(
        max_seq_len=length, num_layers=options.layers, tie_word_embeddings=True, **sizes
    )
    build = eqx.filter_jit(
        lambda key: jax.tree.map(
            lambda x: x.astype(options.dtype), config.build(hax.Axis("vocab", 128256), key=key)
        )
    )
    return build(jax.random.key(0))


def build_job(options: argparse.Namespace) -> tuple[Any, list[Any]]:
    """The engine and its requests."""
    from levanter.inference.engine import InferenceEngine, InferenceEngineConfig, Request
    from levanter.inference.jit_scheduler import SeqDecodingParams

    count, length = options.prompts, options.prompt_length + options.new_tokens
    config = InferenceEngineConfig(
        max_seq_len=max(1024, length),
        max_seqs=count,
        max_seqs_in_prefill=count,
        max_prefill_size=count * options.prompt_length,
        max_pages=512,
        compute_dtype=options.dtype,
    )
    model = build_model(options, config.max_seq_len)
    common = dataclasses.replace(
        SeqDecodingParams.default(),
        max_num_tokens=jnp.int32(length),
        temperature=jnp.float32(0.7),
        top_p=jnp.float32(0.95),
    )
    prompts = np.random.default_rng(0).integers(
        model.Vocab.size, size=(count, options.prompt_length)
    )
    requests = [
        Request(prompt, index, dataclasses.replace(common, key=jax.random.PRNGKey(index)), 1)
        for index, prompt in enumerate(prompts.tolist())
    ]
    return InferenceEngine.from_model_with_config(model, None, config), requests


def choose(variant: str) -> None:
    if variant != "stock":
        levattn.enable("auto" if variant == "ceiling" else variant)
    if variant == "ceiling":
        from levanter.layers import attention

        attention.ragged_paged_attention = lambda q, cache, *_, **__: q + cache.array[0, 0, 0, 0]


def time_job(engine: Any, requests: list[Any]) -> str:
    marks = [time.perf_counter()]
    result = engine.generate(requests, step_callback=lambda _: marks.append(time.perf_counter()))
    end, steps = time.perf_counter(), len(result.tokens[0]) - 1
    return (
        f"{result.total_generated / (end - marks[0]):.0f} tokens a second; "
        f"prefill {marks[1] - marks[0]:.2f} s; "
        f"a decode step {1000 * (end - marks[1]) / steps:.1f} ms"
    )


def gaps_to_training(engine: Any, requests: list[Any]) -> np.ndarray:
    """Of each sampled token's log-probability, for 8 requests that sample from the whole model."""
    import equinox as eqx
    import haliax as hax
    from levanter.layers.attention import AttentionMask

    plain = {"temperature": jnp.float32(1), "top_p": jnp.float32(1)}
    requests = [
        dataclasses.replace(r, decode_params=dataclasses.replace(r.decode_params, **plain))
        for r in requests[:8]
    ]
    result, start = engine.generate(requests), len(requests[0].prompt_tokens)
    rows = np.concatenate([[r.prompt_tokens for r in requests], result.tokens], axis=1)

    @eqx.filter_jit
    def scored(model: Any, rows: jax.Array) -> jax.Array:
        logits = model(hax.named(rows, ("batch", "position")), AttentionMask.causal())
        logits = logits.rearrange(("batch", "position", "vocab")).array[:, start - 1 : -1]
        scores = jax.nn.log_softmax(logits.astype(jnp.float32))
        return jnp.take_along_axis(scores, rows[:, start:, None], 2)[..., 0]

    return np.abs(np.array(result.logprobs) - scored(engine.model, jnp.asarray(rows)))


def busiest_kernels(engine: Any, requests: list[Any]) -> list[tuple[str, float]]:
    """Each with its milliseconds over the whole job."""
    spent: collections.Counter[str] = collections.Counter()
    for kernel, ms in kernels.milliseconds_by_kernel(lambda: engine.generate(requests)).items():
        for name in ("all kernels", "levattn" if "levattn" in kernel else kernel[:60]):
            spent[name] += ms
    return [*spent.most_common(12), ("levattn", spent["levattn"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variant", choices=("flash", "reference", "stock", "ceiling"))
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--prompt-length", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--pretrained", metavar="NAME")
    parser.add_argument("--dtype", type=jnp.dtype, default="bfloat16")
    parser.add_argument("--gap", action="store_true", help="also compare with the training path")
    parser.add_argument("--profile", action="store_true", help="also list the busiest kernels")
    parser.add_argument("--lock", type=Path, help="a file through which runs take turns")
    options = parser.parse_args()

    choose(options.variant)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("data", "model"))
    with jax.set_mesh(mesh), open(options.lock or os.devnull, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        job = build_job(options)
        for _ in range(2):  # the engine compiles in its first two jobs, whatever their size
            job[0].generate(job[1][:1])
        if options.gap:
            gaps = gaps_to_training(*job)
            print(f"gap in log-probability: mean {gaps.mean():.2g}, largest {gaps.max():.2g}")
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(1 if options.variant == "stock" else 3):
            print(f"{options.variant} on {jax.devices()[0].device_kind}: {time_job(*job)}")
        for name, milliseconds in busiest_kernels(*job) if options.profile else ():
            print(f"{milliseconds:10.1f} ms  {name}")


if __name__ == "__main__":
    # Left alone, Levanter contacts wandb and a cloud metadata server.
    os.environ |= {"WANDB_MODE": "disabled", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    os.environ.setdefault("MARIN_PREFIX", tempfile.gettempdir())
    main()
