"""What a strategy for context parallelism provides."""

import abc
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call

from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.operands import DECLARATIONS, Operands
from levattn.request import ContextStrategy

SMALL_ROUND = 64 * 2**20
"""Bytes. Cutting a round any smaller would cost more in launches than it saves in memory."""


@dataclass(frozen=True)
class Strategy(abc.ABC):
    """How the shards of a row get from their own blocks to calls that a backend can serve.

    It describes the way there only. Results and gradients come back by the transpose of `send`.
    """

    row: Problem
    """The whole length, with the examples and heads that these shards hold."""
    axes: tuple[str, ...]
    shards: int
    keys_are_split: bool
    """Otherwise every shard starts with all keys and values."""

    name: ClassVar[ContextStrategy]
    hides_traffic: ClassVar[bool] = False
    """It has `pack` and `unpack`, so a round's transfer can run beside its neighbour's work."""

    @abc.abstractmethod
    def objection(self) -> Objection | None:
        """Why it cannot serve the row, if it cannot."""

    @property
    @abc.abstractmethod
    def call(self) -> Problem:
        """What a backend is asked for."""

    @abc.abstractmethod
    def send(self, name: str, x: jax.Array) -> list[jax.Array]:
        """From a round's share of an operand to that operand of each call. It is linear."""

    def pack(self, name: str, x: jax.Array) -> jax.Array | None:
        """If one all-to-all can do what `send` does: [shards, ...], with the part for each."""
        return None

    def unpack(self, name: str, parts: jax.Array) -> list[jax.Array]:
        """What `send` gives, from the parts that the shards have packed for this one."""
        raise NotImplementedError

    def place(self, calls: list[Operands]) -> list[Operands]:
        """Mends the operands that refer to positions, where sending has changed those."""
        return calls

    def shares(self, name: str) -> bool:
        """Several calls read one element of the operand, so its gradient is a sum."""
        return name != "q"

    @property
    def rounds(self) -> int:
        """The heads go through in this many rounds, so few copies are alive at a time."""
        return 1

    @property
    def cuts_groups(self) -> bool:
        """All rounds have the same key heads, and each a part of their query heads."""
        return False

    @property
    def groups(self) -> int:
        """A round takes its share from each of this many equal runs of heads."""
        return 1

    def round_axis(self, name: str, x: jax.Array) -> int | None:
        """The axis along which the rounds differ."""
        axis = axis_of(name, "head") if self.cuts_groups else axis_of(name, "head", "kv_head")
        return None if self.rounds == 1 or axis is None or x.shape[axis] == 1 else axis

    @property
    def own_length(self) -> int:
        return self.row.q_len // self.shards

    @property
    def index(self) -> jax.Array:
        return lax.axis_index(self.axes)

    def swap(self, parts: jax.Array) -> jax.Array:
        """From [shards, ...] with a part for each, to the same with one from each."""
        return lax.all_to_all(parts, self.axes, 0, 0, tiled=True)

    def swap_together[T](self, parcels: T) -> T:
        """Swaps each leaf, in one NCCL group. Joining them into one array would copy each twice."""

        def each(parcels: T) -> T:
            return jax.tree.map(self.swap, parcels)

        # On CPUs, collectives inside a call can deadlock with those around it.
        as_group = xla_metadata_call(each, _collectives_group="", inlineable=False)
        return lax.platform_dependent(parcels, cuda=as_group, default=each)

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        # Under a vmap that has left an axis Explicit, JAX cannot lower all_gather's transpose.
        if jax.sharding.get_abstract_mesh().explicit_axes:
            copies = jnp.concatenate([x] * self.shards, axis)
            return lax.all_to_all(copies, self.axes, axis, axis, tiled=True)
        return lax.all_gather(x, self.axes, axis=axis, tiled=True)

    def move(self, x: jax.Array, moves: Iterable[tuple[int, int]]) -> jax.Array:
        """Sends x from shard to shard. Those that are no move's target get zeros."""
        # `ppermute` numbers the shards by the mesh's order of the axes, which may not be ours.
        mesh_order = jax.sharding.get_abstract_mesh().axis_names or self.axes
        axes = tuple(axis for axis in mesh_order if axis in self.axes)
        numbers = np.arange(self.shards).reshape([lax.axis_size(axis) for axis in axes])
        number = numbers.transpose([axes.index(axis) for axis in self.axes]).ravel().tolist()
        return lax.ppermute(x, axes, [(number[source], number[target]) for source, target in moves])

    def piece(self, **changes: Any) -> Problem:
        """The row's problem with other sizes."""
        partial_keys = self.shares("k") or self.cuts_groups
        p = dataclasses.replace(self.row, partial_keys=partial_keys, **changes)
        return dataclasses.replace(p, mask_per_head=p.mask_per_head and p.heads > 1)

    def split_axis(self, name: str, x: jax.Array) -> int | None:
        """The axis of which a shard has only its own block."""
        wanted = ("query", "key") if self.keys_are_split else ("query",)
        axis = axis_of(name, *wanted)
        broadcasts = axis is not None and name in ("mask", "bias") and x.shape[axis] == 1
        return None if broadcasts else axis

    def fewest_rounds(self, key_heads: int, group: int, key_copies: float) -> int:
        """For a shard that serves these heads, so that a round needs a quarter of its own memory.

        `key_copies` is how many times its own keys and values a shard gets, over all rounds.
        """
        # Each cut of a group adds a pass over dk and dv, so it gets as few as will overlap at all.
        cuts = next((n for n in range(2, group) if group % n == 0), group)
        p, most = self.row, cuts if key_heads == 1 else key_heads
        numbers = p.batch * self.own_length * (p.head_size + p.value_size)
        head = numbers * jnp.dtype(p.dtype).itemsize
        own = 2 * head * (p.heads + p.kv_heads)  # the inputs, the output, and their gradients
        copies = 2 * head * (p.heads + key_copies * p.kv_heads)
        enough = math.ceil(copies / max(own / 4, SMALL_ROUND))
        return next((n for n in range(enough, most) if most % n == 0), most)


def axis_of(name: str, *kinds: str) -> int | None:
    """Where the operand has an axis of one of these kinds."""
    return next((i for i, kind in enumerate(DECLARATIONS[name].axes) if kind in kinds), None)


def is_banded(problem: Problem) -> bool:
    """The problem describes its mask by the queries' positions."""
    windowed = problem.window is not None or problem.bidirectional_window is not None
    return problem.causal or problem.shifted or windowed


def join_shards(parts: jax.Array, axis: int) -> jax.Array:
    """Lays the parts of [shards, ...] end to end along their `axis`."""
    return lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)
