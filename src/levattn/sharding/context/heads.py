"""Ulysses: each shard trades its block of every head for the whole length of a few heads.

All shards then have the same mask, so their work is equal whatever the documents are.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from levattn.objection import Objection
from levattn.problem import Problem
from levattn.request import ContextStrategy
from levattn.sharding.context.strategy import Strategy, axis_of


class Heads(Strategy):
    name = ContextStrategy.HEADS

    def objection(self) -> Objection | None:
        if self.row.heads % self.shards == 0:
            return None
        return Objection(
            f"{self.shards} shards do not divide the {self.row.heads} heads that they share",
            "use a number of context shards that divides them",
        )

    @property
    def repeats(self) -> int:
        """How many shards need each key head."""
        return self.shards // math.gcd(self.shards, self.row.kv_heads)

    @property
    def rounds(self) -> int:
        return self.fewest_rounds(self.row.kv_heads * self.repeats // self.shards, self.repeats)

    @property
    def call(self) -> Problem:
        row, parts = self.row, self.shards * self.rounds
        return self.piece(
            heads=row.heads // parts,
            kv_heads=row.kv_heads * self.repeats // parts,
        )

    def shares(self, name: str) -> bool:
        return self.repeats > 1 if name in ("k", "v") else name != "q"

    def send(self, name: str, x: jax.Array) -> list[jax.Array]:
        heads, positions = axis_of(name, "head", "kv_head"), self.split_axis(name, x)
        if name in ("k", "v"):
            x = jnp.repeat(x, self.repeats, axis=heads)
        if heads is None or x.shape[heads] == 1:
            return [x if positions is None else self.gather(x, positions)]
        if positions is None:
            count = x.shape[heads] // self.shards
            return [lax.dynamic_slice_in_dim(x, self.index * count, count, heads)]
        return [lax.all_to_all(x, self.axes, heads, positions, tiled=True)]
