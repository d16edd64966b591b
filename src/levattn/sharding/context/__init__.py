"""Context parallelism: chooses how the shards of a row work together. One strategy a file."""

from levattn.problem import Problem
from levattn.request import ContextStrategy
from levattn.sharding.context.gather import Gather
from levattn.sharding.context.halo import Halo
from levattn.sharding.context.heads import Heads
from levattn.sharding.context.strategy import Strategy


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
    if halo.objection() is None:
        reach = sum(halo.reach)
        # The first shard has less to do under a wide window. Packed shards differ more, once a
        # block holds only a few windows.
        is_uneven = row.packed and 8 * reach > halo.own_length and against_heads is None
        if 6 * reach <= row.q_len and not is_uneven:
            return halo, f"the window reaches only {reach} keys of other shards"
    if not gather.keys_are_split:
        return gather, "every shard has the keys already"
    if row.has_mask or row.has_bias:
        return gather, "a dense mask or bias can then stay split"
    if against_heads:
        return gather, against_heads.reason
    return heads, f"they divide the {row.heads} heads, which gives each the same work"
