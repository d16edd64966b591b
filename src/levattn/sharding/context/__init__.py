"""Context parallelism: chooses how the shards of a row work together. One strategy a file."""

import bisect
import dataclasses

from levattn.problem import Problem
from levattn.request import ContextStrategy
from levattn.sharding.context.gather import Gather
from levattn.sharding.context.halo import Halo
from levattn.sharding.context.heads import Heads
from levattn.sharding.context.strategy import Strategy

NARROWEST_HALO = 32
"""Each width is one more branch to compile, and below this a transfer's time is all latency."""
_WIDTH_STEP = 2.5
"""A halo in a branch is fetched again in backward, which adds up to a half. So with this step a
run-time window sends under 4 times the bytes of a static one."""


def choose(
    row: Problem, axes: tuple[str, ...], shards: int, keys_are_split: bool, asked: ContextStrategy
) -> tuple[Strategy, str]:
    """A strategy, and a sentence for the log that names it with the reason."""
    facts = row, axes, shards, keys_are_split
    halo, heads, gather = Halo(*facts), Heads(*facts), Gather(*facts)
    if asked is ContextStrategy.AUTO:
        strategy, reason = _best(halo, heads, gather)
    else:
        strategy, reason = {s.name: s for s in (halo, heads, gather)}[asked], "it was asked for"
        if objection := strategy.objection():
            fixes = filter(None, [objection.fix, "set the context strategy to auto"])
            raise ValueError(
                f"The context strategy {asked} cannot serve {row}: {objection.reason}. "
                f"Fix: {', or '.join(fixes)}"
            )
    rounds = f", in {strategy.rounds} rounds" if strategy.rounds > 1 else ""
    return (
        strategy,
        f"{shards} context shards use the strategy {strategy.name}{rounds}, as {reason}",
    )


def _best(halo: Halo, heads: Heads, gather: Gather) -> tuple[Strategy, str]:
    row, against_heads = gather.row, heads.objection()
    if halo.objection() is None and _pays(halo):
        return halo, f"the window reaches only {sum(halo.reach)} keys of other shards"
    if not gather.keys_are_split:
        return gather, "every shard has the keys already"
    if row.has_mask or row.has_bias:
        return gather, "a dense mask or bias can then stay split"
    if against_heads:
        return gather, against_heads.reason
    return heads, f"they divide the {row.heads} heads, which gives each the same work"


def _pays(halo: Halo) -> bool:
    """The first shard has less to do under a wide window. Packed shards differ more, once a block
    holds only a few windows."""
    row, reach = halo.row, sum(halo.reach)
    heads = Heads(row, halo.axes, halo.shards, halo.keys_are_split)
    is_uneven = row.packed and 8 * reach > halo.own_length and heads.objection() is None
    return 6 * reach <= row.q_len and not is_uneven


def halos_beside(general: Strategy) -> tuple[Halo, ...]:
    """Those to choose among at run time, from the narrowest."""
    facts = general.row, general.axes, general.shards, general.keys_are_split
    if not general.row.ranged or isinstance(general, Halo) or Halo(*facts, 0).objection():
        return ()
    widths = range(general.row.q_len + 1)
    widest = bisect.bisect(widths, False, key=lambda width: not _pays(Halo(*facts, width))) - 1
    steps = (int(widest / _WIDTH_STEP**n) for n in range(widest.bit_length()))
    return tuple(_beside(general, Halo(*facts, x)) for x in steps if x >= NARROWEST_HALO)[::-1]


def _beside(general: Strategy, halo: Halo) -> Halo:
    """In enough rounds to need no more memory than the general strategy."""
    kv_heads, blocks = halo.row.kv_heads, 1 + sum(halo.reach) / halo.own_length
    enough = min(round(general.rounds * blocks), kv_heads)
    rounds = next(n for n in range(enough, kv_heads + 1) if kv_heads % n == 0)
    return dataclasses.replace(halo, turns=rounds)
