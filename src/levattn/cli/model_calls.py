"""Finds the attention calls of a Levanter config by tracing its model, with no weights or data."""

import argparse
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from levattn import request, serve, settings
from levattn.cli import UsageError, configs
from levattn.machines.environment import Environment
from levattn.objection import quote
from levattn.plugin import advice
from levattn.selection.decision import Decision

_VOCABULARY = 1024
"""It does not reach attention, and finding the real one would load the tokenizer."""


@dataclass(frozen=True)
class Run:
    has_key: bool
    """The config sets attention_backend. If not, the decisions are those of auto."""
    mesh: dict[str, int]
    microbatch: int | None
    """Over all devices. None when sampling."""
    decisions: list[Decision]
    advice: str | None

    def __str__(self) -> str:
        devices = math.prod(self.mesh.values())
        axes = " x ".join(f"{name} {size}" for name, size in self.mesh.items() if size > 1)
        where = f"{devices} devices ({axes})" if devices > 1 else "1 device"
        what = "Sampling" if self.microbatch is None else f"A microbatch of {self.microbatch}"
        return f"{what} on {where}. Shapes are one device's share."


def trace(options: argparse.Namespace, machine: Environment | None = None, devices: int = 1) -> Run:
    """The run of `options.config` on `devices` like `machine`, or on those that are here."""
    config = configs.read(options)
    has_key = settings.current().request is not None
    asked = settings.current() if has_key else settings.Settings(request.AUTO)
    try:
        model = configs.model_of(config)
        mesh = _mesh(config.trainer, options.devices, devices if machine else jax.device_count())
        microbatch = None if options.main == "sample_lm" else _microbatch(config, mesh)
        with settings.using(asked), serve.dry_run(machine) as decisions:
            if microbatch is None:
                _trace_engine(config, model, mesh)
            else:
                _trace_model(config, model, mesh, microbatch)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"cannot trace the model of {options.config}: {quote(error)}") from error
    distinct = list(dict.fromkeys(decisions))
    return Run(has_key, dict(mesh.shape), microbatch, distinct, advice.on_saving(config, model))


def _mesh(trainer: Any, asked: int | None, available: int) -> AbstractMesh:
    slices = math.prod(size for size in trainer.mesh.dcn_axes.values() if size > 0)
    fewest = slices * math.prod(size for size in trainer.mesh.axes.values() if size > 0)
    devices = asked or (available if available % fewest == 0 else fewest)
    try:
        within, across = trainer.mesh.axis_shapes(devices, slices)
    except ValueError as error:
        raise UsageError(f"trainer.mesh does not fit --devices {devices}: {error}") from error
    shape = within | across
    kind = AxisType.Explicit if trainer.use_explicit_mesh_axes else AxisType.Auto
    return AbstractMesh(tuple(shape.values()), tuple(shape), (kind,) * len(shape))


def _evaluates(config: Any) -> bool:
    return hasattr(config, "max_eval_length")


def _microbatch(config: Any, mesh: AbstractMesh) -> int:
    trainer = config.trainer
    axes = trainer.compute_axis_mapping[trainer.batch_axis_name]
    shards = math.prod(mesh.shape.get(a, 1) for a in ([axes] if isinstance(axes, str) else axes))
    if _evaluates(config) and trainer.per_device_eval_parallelism > 0:
        return trainer.per_device_eval_parallelism * shards
    if trainer.per_device_parallelism > 0:
        return trainer.per_device_parallelism * shards
    sizes = trainer.train_batch_size
    batch = sizes if isinstance(sizes, int) else max(step.value for step in sizes)
    if batch <= 0 or batch % shards:
        raise UsageError(
            f"trainer.train_batch_size is {batch}, which {shards} data-parallel devices cannot "
            "share. Fix: change it, or --devices"
        )
    return batch


def _trace_model(config: Any, model_config: Any, mesh: AbstractMesh, microbatch: int) -> None:
    import haliax as hax
    from levanter.layers.attention import AttentionMask
    from levanter.models.asr_model import ASRConfig
    from levanter.utils.tree_utils import inference_mode

    trainer, speech = config.trainer, isinstance(model_config, ASRConfig)
    batch, positions = hax.Axis(trainer.batch_axis_name, microbatch), model_config.max_Pos
    if _evaluates(config):
        positions = positions.resize(config.max_eval_length)
    elif not hasattr(config, "model"):  # lora_lm takes any length
        positions = positions.resize(config.train_seq_len)
    elif config.train_seq_len is not None and not speech:
        if not 0 < config.train_seq_len <= positions.size:
            raise UsageError(
                f"train_seq_len must be from 1 to model.max_seq_len ({positions.size}), "
                f"got {config.train_seq_len}"
            )
        positions = positions.resize(config.train_seq_len)

    def forward() -> None:
        key = jax.random.PRNGKey(0)
        build = model_config.build_asr if speech else model_config.build
        model = build(hax.Axis("vocab", _VOCABULARY), key=key)
        model = inference_mode(trainer.mp.cast_to_compute(model), _evaluates(config))
        tokens, mask = hax.zeros((batch, positions), jnp.int32), AttentionMask.causal()
        if speech:
            axes = (batch, model_config.Mels, model_config.MelPos)
            model(hax.zeros(axes, trainer.mp.compute_dtype), tokens, mask, key=key)
        elif config.data.block_cross_document_attention:
            model.activations(tokens, mask.with_segment_ids(tokens), key=key)
        else:
            model.activations(tokens, mask, key=key)

    with jax.sharding.use_abstract_mesh(mesh), hax.axis_mapping(trainer.compute_axis_mapping):
        jax.eval_shape(forward)


def _trace_engine(config: Any, model_config: Any, mesh: AbstractMesh) -> None:
    """The two shapes that Levanter's engine gives the model: prefill's, then decoding's."""
    import haliax as hax
    from levanter.inference.jit_scheduler import DecodeState
    from levanter.inference.page_table import PageTable

    engine, trainer = config.engine, config.trainer
    seqs, per_seq = engine.max_seqs, engine.max_pages_per_seq

    def decode(tokens: int) -> None:
        model = model_config.build(hax.Axis("vocab", _VOCABULARY), key=jax.random.PRNGKey(0))
        model = trainer.mp.cast_to_compute(model)
        if not hasattr(model, "decode"):
            raise UsageError(f"{type(model).__name__} cannot sample: it has no decode method")
        table = PageTable.init(engine.max_pages or seqs * per_seq, seqs, engine.page_size, per_seq)
        ids = hax.zeros({"position": tokens}, jnp.int32)
        _, batch = DecodeState.init(table).allocate_for_seq(ids, ids)
        model.decode(ids, model.initial_cache(table.spec(), dtype=engine.compute_dtype), batch, ids)

    with jax.sharding.use_abstract_mesh(mesh), hax.axis_mapping(trainer.compute_axis_mapping):
        for tokens in (
            engine.max_prefill_size or per_seq * engine.page_size,
            engine.imputed_max_tokens_per_round,
        ):
            jax.eval_shape(functools.partial(decode, tokens))
