"""Times one layer of paged attention, for our backends and their peers.

    python benchmarks/paged.py

flash-attn3-jax and stock Levanter are timed if they are installed. One call is too short to time,
so a compiled function chains several, each on its own cache so that none finds its keys in L2.
"""

import argparse
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from tabulate import tabulate

import attention
import levattn
import timing
from levattn.cli.bench import stock
from levattn.problem import paged
from levattn.trials import paged as paged_trial
from paged_workloads import PAGE_SIZE, PAGED_WORKLOADS, SEQUENCES, PagedWorkload

CHAIN = 8
CONTENDERS = ("flash", "fa3", "reference", "stock")
Attend = Callable[[jax.Array, Any, dict[str, jax.Array]], jax.Array]
"""Of q, the cache and the tables."""


def draw(w: PagedWorkload) -> tuple[jax.Array, list[jax.Array], dict[str, Any]]:
    queries, lengths = w.queries_and_lengths()
    pages = -(-lengths // PAGE_SIZE)
    tables = paged_trial.tables(queries, lengths, PAGE_SIZE, (SEQUENCES, pages.max()))
    q_key, cache_key = jax.random.split(jax.random.key(0))
    q = jax.random.normal(q_key, (queries.sum(), w.heads, w.size), jnp.bfloat16)
    shape = (pages.sum(), PAGE_SIZE, 2 * w.kv_heads, w.size)
    cache = jax.random.normal(cache_key, shape, jnp.bfloat16)
    return q, [cache * sign for sign in (1, -1) * (CHAIN // 2)], jax.device_put(tables)


def prepare(
    name: str, q: jax.Array, caches: list[jax.Array], tables: dict[str, Any], count: int
) -> Any:
    """FlashAttention-3 gets keys and values apart, and only the sequences that are in use."""
    if not name.startswith("fa3"):
        return q, caches if name == "flash" else caches[:1], tables
    own = {
        "lens": tables["kv_lens"][:count],
        "pages": tables["page_indices"][:count] % len(caches[0]),
    }
    return q, [(cache[:, :, 0::2], cache[:, :, 1::2]) for cache in caches], own


def flash_attention_3(splits: int, q: jax.Array, cache: Any, tables: dict[str, Any]) -> jax.Array:
    from flash_attn3_jax import flash_mha_with_kvcache

    options = {"cache_seqlens": tables["lens"], "page_table": tables["pages"], "num_splits": splits}
    return flash_mha_with_kvcache(q[:, None], *cache, **options)[:, 0]


def contenders(w: PagedWorkload, names: list[str]) -> Iterator[tuple[str, Attend]]:
    for name in ("flash", "reference"):
        if name in names:
            yield (
                name,
                lambda q, cache, tables, name=name: levattn.paged_attention(
                    q, cache, **tables, backend=name
                ),
            )
    if (
        "fa3" in names
        and importlib.util.find_spec("flash_attn3_jax")
        and not w.prompts
        and w.size == 128
    ):
        for splits in (1, 2, 4, 16):
            yield f"fa3-{splits}", functools.partial(flash_attention_3, splits)
    if "stock" in names and importlib.util.find_spec("levanter"):
        yield (
            "stock",
            lambda q, cache, tables: stock.attend_paged(*paged.normalise(q, cache, **tables)),
        )


def chain(attend: Attend, q: jax.Array, caches: list[Any], tables: dict[str, Any]) -> Any:
    """The first result, and the last. Each call's output is the next one's queries."""
    first = q = attend(q, caches[0], tables)
    for cache in caches[1:]:
        q = attend(q, cache, tables)
    return first, q


def measure(w: PagedWorkload, runs: dict[str, Any], drawn: Any) -> dict[str, float]:
    count = w.decoding + len(w.prompts)
    apart = prepare("fa3", *drawn, count) if "fa3-1" in runs else None
    inputs = {n: apart if n.startswith("fa3") else prepare(n, *drawn, count) for n in runs}
    calls = {name: functools.partial(run.result(), *inputs[name]) for name, run in runs.items()}
    first = next(iter(calls.values()))()[0]
    for name, call in calls.items():
        if not (distance := float(attention.difference(first, call()[0]))) < 0.05:
            raise ArithmeticError(f"{name} is {distance} from the first contender's result")
    seconds = timing.take_turns({name: timing.timer(call) for name, call in calls.items()})
    times = {name: 1000 * seconds[name] / len(inputs[name][1]) for name in calls}
    best = [times.pop(name) for name in calls if name.startswith("fa3")]
    return times | ({"fa3": min(best)} if best else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--workloads", nargs="+", choices=PAGED_WORKLOADS, default=list(PAGED_WORKLOADS)
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)

    draws, runs = {}, {}
    with ThreadPoolExecutor() as pool:
        for workload in options.workloads:
            w = PAGED_WORKLOADS[workload]
            draws[workload] = pool.submit(jax.jit(functools.partial(draw, w)).lower().compile)
            runs[workload] = {}
            for name, attend in contenders(w, options.contenders):
                count = w.decoding + len(w.prompts)
                shapes = jax.eval_shape(
                    lambda name=name, w=w, count=count: prepare(name, *draw(w), count)
                )
                lowered = jax.jit(functools.partial(chain, attend)).lower(*shapes)
                runs[workload][name] = pool.submit(lowered.compile)

    rows = []
    for workload, compiled in runs.items():
        w = PAGED_WORKLOADS[workload]
        times = measure(w, compiled, draws[workload].result()())
        rows.append([workload, w.floor_ms(), *map(times.get, options.contenders)])
    print(f"{jax.devices()[0].device_kind}: ms a call")
    print(
        tabulate(rows, ["workload", "floor", *options.contenders], "plain", ".4g", missingval="-")
    )


if __name__ == "__main__":
    main()
