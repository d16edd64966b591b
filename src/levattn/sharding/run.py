"""Runs a cut call of either operation under `shard_map`."""

import functools
from typing import Any

import jax

from levattn import jax_private
from levattn.backends import varying
from levattn.backends.runner import Runner
from levattn.sharding import placement
from levattn.sharding.cut import Cut


def run(runner: Runner, cut: Cut, operands: Any) -> Any:
    """The result is sharded as the cut has q."""
    operands = _vary_alike(operands)
    return cut.attend(runner, operands) if cut.mesh is None else _run_sharded(runner, cut, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_sharded(runner: Runner, cut: Cut, operands: Any) -> Any:
    mesh, specs = cut.mesh, cut.specs(operands)
    assert mesh is not None
    taken = {*mesh.manual_axes, *cut.left_to_xla, *jax_private.vmapped_axes()[1]}
    axes, reshard = frozenset(mesh.axis_names) - taken, functools.partial(placement.reshard, mesh)
    # Under a sharded vmap, XLA cannot partition a `shard_map` whose axes all have size 1.
    if not axes or (cut.vmapped and cut.size(tuple(axes)) == 1):
        whole = jax.tree.map(lambda x: reshard(x, jax.P()), operands) if axes else operands
        return jax.tree.map(lambda x: reshard(x, specs.q) if axes else x, cut.attend(runner, whole))
    operands = jax.tree.map(reshard, operands, specs)  # shard_map moves nothing on Explicit axes

    def body(own: Any) -> Any:
        return cut.attend(runner, _vary_alike(own))

    return jax.shard_map(
        # If the caller's shard_map left us some axes, JAX cannot lower residuals that vary over
        # both its axes and ours. So keep none.
        jax.checkpoint(body) if varying.axes_of(operands.q) else body,
        mesh=mesh,
        axis_names=axes,
        in_specs=(specs,),
        out_specs=specs.q,
        # Unchecked, backward sums over idle axes for nothing. Checked, a sharded vmap fails.
        check_vma=not cut.vmapped,
    )(operands)


def _vary_alike(operands: Any) -> Any:
    """Makes every operand vary over the same manual axes, as a custom call requires.

    The transpose of this cast sums the gradients of what the shards share, such as the sinks.
    """
    union = frozenset[str]().union(*map(varying.axes_of, jax.tree.leaves(operands)))
    return jax.tree.map(lambda x: varying.over(x, union), operands)
