"""How a call's named axes map onto the dimensions of plain [batch, length, heads, size] arrays."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray
from haliax.partitioning import current_thread_local_mapping

Dimension = tuple[hax.Axis, ...]
"""The named axes that are flattened into one plain dimension, outermost first."""

_HEAD_NAMES = frozenset({"heads", "head", "kv_head", "kv_heads"})


@dataclass(frozen=True)
class Layout:
    """The axes behind each plain dimension. Haliax's axis mapping shards by these names."""

    batch: Dimension
    q_positions: Dimension
    kv_positions: Dimension
    kv_heads: Dimension
    group: Dimension
    """Axes that only the queries have: they share their keys."""
    head_size: Dimension
    value_size: Dimension

    @property
    def heads(self) -> Dimension:
        return self.kv_heads + self.group

    @property
    def q(self) -> tuple[Dimension, ...]:
        return self.batch, self.q_positions, self.heads, self.head_size

    @property
    def k(self) -> tuple[Dimension, ...]:
        return self.batch, self.kv_positions, self.kv_heads, self.head_size

    @property
    def v(self) -> tuple[Dimension, ...]:
        return self.batch, self.kv_positions, self.kv_heads, self.value_size

    @property
    def scores(self) -> tuple[Dimension, ...]:
        return self.batch, self.heads, self.q_positions, self.kv_positions

    @property
    def output(self) -> tuple[Dimension, ...]:
        return self.batch, self.q_positions, self.heads, self.value_size


def infer(
    q: NamedArray,
    k: NamedArray,
    v: NamedArray,
    *,
    q_positions: hax.AxisSelection,
    kv_positions: hax.AxisSelection,
    head_size: hax.AxisSelector,
    per_example: Iterable[NamedArray],
    per_head: Iterable[NamedArray],
) -> Layout:
    """The layout of a call.

    Whether an axis of both queries and keys counts as batch or as heads does not change the
    result, only the copies made. Names decide, unless an argument that our backends take for each
    example (`per_example`) or for each head (`per_head`) varies along it.
    """
    q_axes, kv_axes = _resolve(q, q_positions), _resolve(k, kv_positions)
    size_axes = _resolve(q, head_size)
    inner = _names(q_axes + kv_axes + size_axes)
    outer = {axis.name: axis for axis in q.axes + k.axes if axis.name not in inner}

    in_keys = _names(k.axes + v.axes)
    in_examples = _names(axis for array in per_example for axis in array.axes)
    in_heads = _HEAD_NAMES | _names(axis for array in per_head for axis in array.axes)
    batch, kv_heads, group = [], [], []
    for name, axis in outer.items():
        if name in in_examples:
            batch.append(axis)
        elif name not in in_keys:
            group.append(axis)
        elif name in in_heads:
            kv_heads.append(axis)
        else:
            batch.append(axis)

    # Found by elimination: latent attention gives the value's size the name of the key's.
    taken = outer.keys() | _names(kv_axes)
    value_axes = tuple(axis for axis in v.axes if axis.name not in taken)
    return Layout(
        tuple(batch), q_axes, kv_axes, tuple(kv_heads), tuple(group), size_axes, value_axes
    )


def to_plain(
    array: NamedArray, dimensions: Sequence[Dimension], *, broadcastable: bool = False
) -> jax.Array:
    """`array` with one dimension for each of `dimensions`, repeated along the axes that it lacks.

    With `broadcastable`, a dimension of which it has no axis at all gets size 1 instead.
    """
    present = {axis.name: index for index, axis in enumerate(array.axes)}
    if broadcastable:
        dimensions = [axes if _names(axes) & present.keys() else () for axes in dimensions]
    axes = [axis for dimension in dimensions for axis in dimension]
    if not set(array.axes) <= set(axes):
        raise ValueError(
            f"An argument of dot_product_attention has the axes {_sizes(array.axes)}, "
            f"but it may only have axes among {_sizes(axes)}."
        )
    plain = jnp.transpose(array.array, [present[a.name] for a in axes if a.name in present])
    plain = plain.reshape([axis.size if axis.name in present else 1 for axis in axes])
    plain = jnp.broadcast_to(plain, [axis.size for axis in axes])
    return plain.reshape([math.prod(axis.size for axis in each) for each in dimensions])


def to_named(out: jax.Array, layout: Layout, q: NamedArray) -> NamedArray:
    """A plain output, with its axes in the order of stock Levanter's: q's, then the value's size.

    XLA cancels the transposition against that of the model, which wants positions first.
    """
    axes = tuple(axis for dimension in layout.output for axis in dimension)
    named = hax.named(out.reshape([axis.size for axis in axes]), axes)
    leading = [axis for axis in q.axes if axis not in layout.head_size]
    others = [axis for axis in axes if axis not in (*leading, *layout.value_size)]
    return named.rearrange((*others, *leading, *layout.value_size))


def has_mapping() -> bool:
    """Whether Haliax's axis mapping says how arrays lie. On an Explicit mesh their types do."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return current_thread_local_mapping() is not None and not explicit


def mesh_axes(*names: str) -> tuple[str, ...]:
    """Those that the mapping splits these named axes over."""
    mapping, mesh = current_thread_local_mapping(), jax.sharding.get_abstract_mesh()
    entries = [mapping.get(name) or () for name in names]
    flat = [axis for entry in entries for axis in ([entry] if isinstance(entry, str) else entry)]
    return tuple(axis for axis in flat if mesh.empty or axis in mesh.axis_names)


def _resolve(array: NamedArray, selection: hax.AxisSelection) -> Dimension:
    names = hax.axis_name(selection)
    return tuple(map(array.resolve_axis, [names] if isinstance(names, str) else names))


def _names(axes: Iterable[hax.Axis]) -> set[str]:
    return {axis.name for axis in axes}


def _sizes(axes: Iterable[hax.Axis]) -> dict[str, int]:
    return {axis.name: axis.size for axis in axes}
