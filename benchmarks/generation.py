"""Times Levanter's engine on random weights in the shape of Llama 3.2 1B.

    python benchmarks/generation.py flash --job short --profile

With --pretrained it downloads that Llama from the Hugging Face hub instead. Compiling takes a
minute. To do that side by side and still time alone, start several with one --lock file.
"""

import argparse
import collections
import dataclasses
import fcntl
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kernel_times
import levattn


class Job(NamedTuple):
    prompts: int
    prompt_lengths: tuple[int, int]
    """The least and the most, as for the next."""
    new_tokens: tuple[int, int]
    engine: dict[str, int]


def _in_one_prefill(prompts: int, length: int) -> Job:
    """The only kind of job that stock Levanter answers."""
    engine = {"max_seq_len": max(1024, length + 64), "max_seqs": prompts, "max_pages": 512}
    engine |= {"max_seqs_in_prefill": prompts, "max_prefill_size": prompts * length}
    return Job(prompts, (length, length), (64, 64), engine)


JOBS = {
    "short": _in_one_prefill(64, 64),
    "long": _in_one_prefill(8, 2048),
    "mixed": Job(512, (16, 1024), (16, 256), {"max_seq_len": 4096}),
    "full-cache": Job(64, (16, 1024), (16, 64), {"max_seq_len": 32768, "max_seqs": 128}),
}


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

    job, random = JOBS[options.job], np.random.default_rng(0)
    config = InferenceEngineConfig(**job.engine, compute_dtype=options.dtype)
    model = build_model(options, config.max_seq_len)
    requests = []
    for index in range(job.prompts):
        length, new_tokens = (random.integers(*span, endpoint=True) for span in job[1:3])
        wishes = dataclasses.replace(
            SeqDecodingParams.default(),
            max_num_tokens=jnp.int32(length + new_tokens),
            temperature=jnp.float32(0.7),
            top_p=jnp.float32(0.95),
            key=jax.random.PRNGKey(index),
        )
        prompt = random.integers(model.Vocab.size, size=length).tolist()
        requests.append(Request(prompt, index, wishes, 1))
    return InferenceEngine.from_model_with_config(model, None, config, {}), requests


def time_job(engine: Any, requests: list[Any]) -> str:
    marks = [time.perf_counter()]
    result = engine.generate(requests, step_callback=lambda _: marks.append(time.perf_counter()))
    end, steps = time.perf_counter(), len(result.tokens[0]) - 1
    text = f"{result.total_generated / (end - marks[0]):.0f} tokens a second"
    if len(requests) > engine.config.max_seqs_in_prefill:  # prefills and steps take turns
        return f"{text}; {result.total_generated} tokens in {end - marks[0]:.2f} s"
    return (
        f"{text}; prefill {1000 * (marks[1] - marks[0]):.0f} ms; "
        f"a step {1000 * (end - marks[1]) / steps:.2f} ms, "
        f"which must read {gigabytes_a_step(engine, requests, steps):.2f} GB"
    )


def gigabytes_a_step(engine: Any, requests: list[Any], steps: int) -> float:
    """The floor: the weights once, and the cached tokens once."""
    weights, cache = (
        sum(x.nbytes for x in jax.tree.leaves(tree))
        for tree in (engine.model, engine.gen_state.cache)
    )
    tokens = sum(len(request.prompt_tokens) + steps / 2 for request in requests)
    return (weights + cache * tokens / (engine.config.max_pages * engine.config.page_size)) / 1e9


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
    for kernel, ms in kernel_times.milliseconds_by_kernel(
        lambda: engine.generate(requests)
    ).items():
        for name in ("all kernels", "levattn" if "levattn" in kernel else kernel[:60]):
            spent[name] += ms
    return [*spent.most_common(16), ("levattn", spent["levattn"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variant", choices=("flash", "reference", "stock"))
    parser.add_argument("--job", choices=JOBS, default="short")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--pretrained", metavar="NAME")
    parser.add_argument("--dtype", type=jnp.dtype, default="bfloat16")
    parser.add_argument("--gap", action="store_true", help="also compare with the training path")
    parser.add_argument("--profile", action="store_true", help="also list the busiest kernels")
    parser.add_argument("--lock", type=Path, help="a file through which runs take turns")
    options = parser.parse_args()

    if options.variant != "stock":
        levattn.enable(options.variant)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("data", "model"))
    with jax.set_mesh(mesh), open(options.lock or os.devnull, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        job = build_job(options)
        for _ in range(2):  # the engine compiles in its first two jobs
            job[0].generate(job[1][: 1 if options.variant == "stock" else None])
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
