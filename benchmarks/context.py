"""What context parallelism costs: traffic and balance, and a projected time.

    python benchmarks/context.py --shards 2 8 64 [--heads 20 5] [--window 512] [--time]

The sharded program is traced for CPU devices, so it needs no GPU. `--time` runs a shard's whole
program but for its transfers on the first device, which should be a GPU, and adds those on paper.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tabulate import tabulate

import levattn
import timing
from levattn.backends.derivatives import Passes
from levattn.backends.runner import Runner
from levattn.machines import detection
from levattn.problem import Problem, arguments, masks
from levattn.problem.operands import Operands
from levattn.request import ContextStrategy
from levattn.selection.choice import Question, select
from levattn.sharding import dense
from levattn.sharding.context.rounds import InRounds
from levattn.sharding.context.strategy import Strategy
from levattn.sharding.cut import Cut

SPEC = PartitionSpec(None, "context")
SIZE = 128


def documents(length: int, seed: int) -> np.ndarray:
    """A row of ids, with lengths that are log-normal around a median of 600."""
    sizes = np.random.default_rng(seed).lognormal(np.log(600), 1.5, length).astype(int) + 1
    return np.searchsorted(sizes.cumsum(), np.arange(length), "right")[None].astype(np.int32)


class Row:
    """One packed causal row in bfloat16, on a mesh of `shards` CPU devices."""

    def __init__(self, options: argparse.Namespace, shards: int, strategy: str) -> None:
        self.options, self.shards, self.strategy = options, shards, strategy
        self.mesh = Mesh(np.array(jax.devices("cpu")[:shards]), ("context",))
        self.q, self.k = (self._shape(heads, SIZE) for heads in options.heads)
        self.ids = self._shape(dtype=jnp.int32)
        self.mask = {"causal": True, "window": options.window}

    def _shape(self, *sizes: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
        shape = (1, self.options.length, *sizes)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, SPEC))

    @functools.cached_property
    def traced(self) -> Any:
        def step(floats: Any, ids: jax.Array, d_out: jax.Array) -> Any:
            options = self.mask | {"segment_ids": ids, "context_strategy": self.strategy}
            out, pull_back = jax.vjp(lambda x: levattn.attention(*x, **options), floats)
            return out, pull_back(d_out)

        with jax.set_mesh(self.mesh):
            return jax.jit(step).trace((self.q, self.k, self.k), self.ids, self.q)

    @functools.cached_property
    def _masks(self) -> Callable[[np.ndarray], Operands]:
        """Runs the real exchange, on all but q, k and v."""

        def own_calls(operands: Operands) -> Operands:
            strategy = self.cut.strategy
            sent = {name: strategy.send(name, x) for name, x in operands.present().items()}
            calls = InRounds(strategy).calls(sent)
            return jax.tree.map(
                lambda *x: jnp.stack(x), *[c._replace(q=None, k=None, v=None) for c in calls]
            )

        def exchange(ids: jax.Array) -> Operands:
            q, k = (jnp.zeros(x.shape, x.dtype) for x in (self.q, self.k))
            problem, operands = arguments.normalise(q, k, k, segment_ids=ids, **self.mask)
            self.cut: Cut = dense.cut_for(problem, operands, SPEC, ContextStrategy(self.strategy))
            return jax.shard_map(own_calls, in_specs=SPEC, out_specs=PartitionSpec("context"))(
                operands
            )

        return jax.jit(exchange)

    def calls(self, seed: int) -> list[Operands]:
        """Each shard's call, but for its q, k and v. Every round has the same."""
        with jax.set_mesh(self.mesh):
            stacked = jax.device_get(self._masks(documents(self.options.length, seed)))
        return [jax.tree.map(lambda x, s=s: x[s], stacked) for s in range(self.shards)]

    def pairs(self, seed: int) -> np.ndarray:
        """How many pairs of query and key each shard computes."""
        calls = self.calls(seed)
        heads = self.cut.local.heads * self.cut.strategy.rounds
        return heads * np.array(
            [np.asarray(_keys_seen(call)).sum(dtype=np.int64) for call in calls]
        )

    def seconds(self, seeds: range) -> float:
        """The busiest shard's, with its copies and without its transfers."""
        busiest = [self.calls(seed)[self.pairs(seed).argmax()] for seed in seeds]
        strategy = _without_transfers(self.cut.strategy)
        q, k = (_own_block(x, self.shards) for x in (self.q, self.k))
        floats, passes = {"q": q, "k": k, "v": -k}, InRounds(strategy)
        return _mean_seconds(strategy.call, passes, floats, busiest)

    def seconds_unsplit(self, seeds: range) -> float:
        """The whole row's on one device."""
        q, k = (_own_block(x, 1) for x in (self.q, self.k))
        rows = [documents(self.options.length, seed) for seed in seeds]
        made = [arguments.normalise(q, k, k, segment_ids=ids, **self.mask) for ids in rows]
        return _mean_seconds(made[0][0], Passes(), {"q": q, "k": k, "v": -k}, [x for _, x in made])


def _own_block(whole: jax.ShapeDtypeStruct, shards: int) -> jax.Array:
    shape = (1, whole.shape[1] // shards, *whole.shape[2:])
    return jax.random.normal(jax.random.key(0, impl="rbg"), shape, whole.dtype)


def _without_transfers(strategy: Strategy) -> Strategy:
    """Each transfer gives back what it took, and the masks have arrived already."""

    class Alone(type(strategy)):
        index = property(lambda _: jnp.int32(0))

        def swap(self, parts: jax.Array) -> jax.Array:
            return jax.lax.optimization_barrier(parts)

        def swap_together(self, parcels: Any) -> Any:
            return self.swap(parcels)

        def move(self, x: jax.Array, moves: Any) -> jax.Array:
            return self.swap(x)

        def gather(self, x: jax.Array, axis: int) -> jax.Array:
            return jnp.concatenate([x] * self.shards, axis)

        def send(self, name: str, x: jax.Array) -> list[jax.Array]:
            return super().send(name, x) if name in ("q", "k", "v") else [x]

        def place(self, calls: list[Operands]) -> list[Operands]:
            return calls

    return Alone(**vars(strategy))


def _mean_seconds(problem: Problem, passes: Passes, floats: Any, rows: list[Operands]) -> float:
    here = detection.current()
    runner = Runner(select(Question(problem), here).implementation, here)
    run = timing.both_passes(lambda x, row: runner.attend(problem, row._replace(**x), passes).out)
    rows = jax.device_put([row._replace(q=None, k=None, v=None) for row in rows])
    timer = timing.timer(lambda: [run(floats, row, floats["q"]) for row in rows])
    timer(1)
    return timing.take_turns({"all": timer}, 3)["all"] / len(rows)


@jax.jit
def _keys_seen(call: Operands) -> jax.Array:
    begins, ends = masks.within_documents(call)
    return jnp.maximum(ends - begins, 0)


def transfers(program: Jaxpr, shards: int) -> Iterator[tuple[float, bool]]:
    """The bytes that one device sends in each, and whether it runs beside a round's work.

    Those that do end at a barrier. tests/sharding/test_on_described_gpus.py holds XLA to that.
    """
    share = {"all_gather": shards - 1, "ppermute": 1}
    share |= dict.fromkeys(("all_to_all", "reduce_scatter"), 1 - 1 / shards)
    barriers = [x for x in program.eqns if x.primitive.name == "optimization_barrier"]
    for equation in program.eqns:
        name = equation.primitive.name
        if name in share:
            yield share[name] * _bytes(equation.invars), False
        elif _is_group(equation):
            is_beside = any(x.invars[0] is equation.outvars[0] for x in barriers)
            yield share["all_to_all"] * _bytes(equation.outvars), is_beside
            continue
        for inner in jaxprs_in_params(equation.params):
            yield from equation.params.get("length", 1) * list(transfers(inner, shards))


def _is_group(equation: JaxprEqn) -> bool:
    """Whether it comes from `Strategy.swap_together`."""
    inner = (x for branch in equation.params.get("branches", ()) for x in branch.eqns)
    return any(x.primitive.name == "xla_metadata_call" for x in inner)


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(math.prod(x.aval.shape) * x.aval.dtype.itemsize for x in arrays)


def seconds_waited(sent: list[tuple[float, bool]], a_round: float, link: float) -> float:
    """`a_round` is the work of both its passes. Forward has 2 of the 7 products, and at most half
    of the transfers."""
    beside = [size / link for size, is_beside in sent if is_beside]
    cover = [a_round * (2 if n < len(beside) // 2 else 5) / 7 for n in range(len(beside))]
    left_over = sum(max(0, time - work) for time, work in zip(beside, cover, strict=True))
    return left_over + sum(size / link for size, is_beside in sent if not is_beside)


def measure(row: Row, unsplit: float | None) -> dict[str, Any]:
    options = row.options
    pairs = np.array([row.pairs(seed) for seed in range(options.rows)])
    imbalance, sent = pairs.max(1) / pairs.mean(1), list(transfers(row.traced.jaxpr, row.shards))
    found = {
        "shards": row.shards,
        "strategy": row.cut.strategy.name,
        "rounds": row.cut.strategy.rounds,
        "MiB sent": sum(size for size, _ in sent) / 2**20,
        "beside work": sum(size for size, is_beside in sent if is_beside) / 2**20,
        "imbalance": np.median(imbalance),
        "at worst": imbalance.max(),
    }
    if unsplit is None:
        return found
    own = row.seconds(range(options.rows))
    link = 1e9 * options.links[row.shards > options.node]
    times = {"even share": unsplit / row.shards, "own program": own}
    times["projected"] = own + seconds_waited(sent, own / row.cut.strategy.rounds, link)
    return found | {f"{name}, ms": 1000 * seconds for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shards", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--strategies", nargs="+", default=["auto"])
    parser.add_argument("--length", type=int, default=65536)
    parser.add_argument("--heads", type=int, nargs=2, default=[32, 8], metavar=("QUERY", "KEY"))
    parser.add_argument("--window", type=int)
    parser.add_argument("--rows", type=int, default=100, help="how many to draw documents for")
    parser.add_argument("--node", type=int, default=8, help="devices in a node")
    parser.add_argument(
        "--links", type=float, nargs=2, default=[300, 50], help="GB/s in a node, and between nodes"
    )
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(options.shards))
    rows = [Row(options, n, name) for n in options.shards for name in options.strategies]
    unsplit = rows[0].seconds_unsplit(range(options.rows)) if options.time else None
    rows = [measure(row, unsplit) for row in rows]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
