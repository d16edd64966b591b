"""Meshes, and what a compiled program sends over them."""

import re
from collections import Counter

import numpy as np
from jax.sharding import AxisType, Mesh

_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def make_mesh(devices, kind=AxisType.Auto, **sizes):
    shape = tuple(sizes.values())
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    grid = np.array(devices[: np.prod(shape)]).reshape(shape)
    return Mesh(grid, tuple(sizes), axis_types=kinds)


def collectives(compiled):
    return Counter(_COLLECTIVE.findall(compiled.as_text()))
