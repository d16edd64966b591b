"""Our keys, as people type them, through Levanter's own `config.main`."""

import copy
import dataclasses
import importlib
import inspect
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import levattn
from levattn import request, settings
from levattn.backends import checkpoint_names

pytest.importorskip("levanter")

import draccus
import levanter.config
from levanter.main.sample_lm import SampleLmConfig
from levanter.main.train_lm import TrainLmConfig
from levanter.models.gpt2 import Gpt2Config
from levanter.models.modernbert import ModernBertConfig

from levattn.plugin.keys import ConfigError

CONFIGS = Path(__file__).parents[2] / "configs"


@dataclass
class Small:
    """A program's config with a real model section. Its parser builds in a moment."""

    model: Gpt2Config = field(default_factory=Gpt2Config)
    seed: int = 0


@pytest.fixture
def parse(tmp_path):
    def parse(text="", *arguments, kind=Small):
        def main(config: kind):
            return config

        path = tmp_path / "config.yaml"
        path.write_bytes(text.encode() or b"{}")
        return levanter.config.main(main, args=["--config_path", str(path), *arguments])()

    return parse


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("attention_backend: flash", [], "flash"),
        ("attention_backend: Flash", [], "flash"),
        ("attention_backend: ' CUDNN '", [], "cudnn"),
        ("attention_backend: flash,cudnn", [], ["flash", "cudnn"]),
        ("attention_backend: [flash, ' Cudnn']", [], ["flash", "cudnn"]),
        ("attention_backend:\r\n- flash\r\n- cudnn\r\nseed: 0\r\n", [], ["flash", "cudnn"]),
        ("\ufeffattention_backend: auto", [], "auto"),
        ("seed: 0\n\ufeffattention_backend: auto", [], "auto"),
        ("Attention-Backend: auto", [], "auto"),
        ("attn_backend: auto", [], "auto"),
        ("model: {attention_backend: flash}", [], "flash"),
        ("model: {attn_backend: Reference}", [], "reference"),
        ("model: {attn_backend: [flash, cudnn]}", [], ["flash", "cudnn"]),
        ("attention_backend: flash\nmodel: {attn_backend: FLASH}", [], "flash"),
        ("attention_backend: flash\nmodel: {attn_backend: default}", [], "flash"),
        ("attention_backend: flash\nmodel: {use_flash_attention: true}", [], "flash"),
        ("", ["--attention_backend", "flash"], "flash"),
        ("", ["--attention_backend=flash,cudnn"], ["flash", "cudnn"]),
        ("", ["--attention_backend", "[flash, cudnn]"], ["flash", "cudnn"]),
        ("", ["--model.attention_backend", "cudnn"], "cudnn"),
        ("", ["--model.attn_backend", "cudnn"], "cudnn"),
        ("attention_backend: flash", ["--attention_backend", "reference"], "reference"),
        ("model: {attn_backend: flash}", ["--attention_backend", "reference"], "reference"),
    ],
)
def test_what_people_type(parse, text, arguments, expected):
    config = parse(text, *arguments)
    assert config.attention_backend == expected
    assert settings.current() == settings.Settings(request.parse(expected))
    assert config.model.attn_backend in (None, "default")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attention_backend: flsh", "'flsh'. Did you mean 'flash'.*auto, flash, cudnn, reference"),
        ("model: {attn_backend: cudn}", "model.attn_backend: .*Did you mean 'cudnn'"),
        ("attention_backend:", "attention_backend is empty"),
        ("attention_backend: ''", "is empty"),
        ("attention_backend: []", "is empty"),
        ("attention_backend: true", "is a name, got True"),
        ("attention_backend: NVTE", "`attention_backend: levanter` and `model.attn_backend: nvte`"),
        ("attention_backend: [flash, jax_flash]", "'jax_flash', which names one of Levanter's"),
        ("attention_backed: auto", "no key attention_backed. Did you mean attention_backend"),
        (
            "attention_backend: flash\nmodel: {attn_backend: vanilla}",
            "attention_backend is flash, but model.attn_backend is vanilla",
        ),
        (
            "attention_backend: auto\nmodel: {use_flash_attention: false}",
            "model.use_flash_attention is false",
        ),
        (
            "attention_backend: flash\nmodel: {attention_backend: cudnn}",
            "attention_backend is flash and model.attention_backend is cudnn",
        ),
        ("attention_deterministic: true", "add `attention_backend: auto`"),
        ("attention_backend: levanter\nattention_deterministic: true", "cannot promise"),
        ("attention_backend: auto\nattention_deterministic: maybe", "true or false, got 'maybe'"),
    ],
)
def test_what_cannot_be_obeyed_is_named(parse, text, message):
    with pytest.raises(ConfigError, match=message):
        parse(text)
    assert settings.current().request is None


@pytest.mark.parametrize(
    "given", [("attention_deterministic: true",), ("", "--attention_deterministic", "True")]
)
def test_determinism(parse, given):
    assert parse(*given, "--attention_backend", "auto").attention_deterministic is True
    assert settings.current().deterministic


def test_levanters_own_choice_stays_with_its_own_name(parse):
    config = parse("attention_backend: levanter\nmodel: {attn_backend: jax_flash}")
    assert config.model.attn_backend == "jax_flash"


def test_a_models_default_is_no_disagreement(parse):
    kind = dataclasses.make_dataclass("Encoder", [("model", ModernBertConfig)])
    config = parse("attention_backend: auto\nmodel: {attn_backend: vanilla}", kind=kind)
    assert config.attention_backend == "auto"


def test_without_the_key_the_config_is_stock(parse):
    parse("attention_backend: flash")
    config = parse("seed: 3\nmodel: {attn_backend: nvte}")
    assert type(config) is Small
    assert config == draccus.decode(Small, {"seed": 3, "model": {"attn_backend": "nvte"}})
    assert settings.current() == settings.Settings()


def test_a_config_without_the_key_leaves_enable_alone(parse):
    levattn.enable("cudnn")
    parse()
    assert str(settings.current().request) == "cudnn"


def test_a_dumped_config_reads_back(parse):
    kind = dataclasses.make_dataclass("Frozen", [("seed", int, 0)], frozen=True)
    config = parse("attention_backend: [flash, cudnn]\nattention_deterministic: true", kind=kind)
    assert parse(draccus.dump(config), kind=kind) == config


def test_the_key_survives_what_levanter_does_to_configs(parse):
    config = parse("attention_backend: flash")
    assert type(config).__name__ == "Small" and isinstance(config, Small)
    config.model = Gpt2Config(num_layers=1)  # as `use_hf_model_config` does
    assert dataclasses.replace(config, seed=1).attention_backend == "flash"
    assert copy.deepcopy(config) == config

    sent = pickle.dumps(config)
    settings.enable(None)  # as in a worker that has parsed nothing
    assert pickle.loads(sent) == config
    assert settings.current().request is None


@dataclass
class OwnModel:
    attention_backend: str = "dense"
    attn_backend: str = "eager"


@pytest.mark.parametrize(
    ("text", "arguments", "ours"),
    [
        ("model: {attention_backend: sparse, attn_backend: flash}", [], None),
        ("attention_backend: auto\nmodel: {attention_backend: sparse}", [], "auto"),
        ("", ["--model.attention_backend", "sparse", "--attention_backend", "flash"], "flash"),
    ],
)
def test_a_models_own_field_of_our_name_is_left_to_it(parse, text, arguments, ours):
    kind = dataclasses.make_dataclass("Own", [("model", OwnModel, field(default_factory=OwnModel))])
    config = parse(text, *arguments, kind=kind)
    assert config.model.attention_backend == "sparse"
    assert settings.current().request == (ours and request.parse(ours))


def test_the_context_strategy(parse):
    key = "attention_context_strategy"
    sent = pickle.dumps(parse(f"attention_backend: auto\n{key}: ' Gather'"))
    parse("attention_backend: auto", f"--{key}", "halo")
    assert settings.current().context_strategy == "halo"
    assert getattr(pickle.loads(sent), key) == "gather"
    with pytest.raises(ConfigError, match="'ring'"):
        parse(f"attention_backend: auto\n{key}: ring")
    with pytest.raises(ConfigError, match=f"{key} is heads, but attention_backend is not set"):
        parse(f"{key}: heads")


def test_precise_gradients(parse):
    parse("attention_backend: auto\nmodel: {attention-precise-gradients: 'Yes'}")
    assert settings.current() == settings.Settings(request.AUTO, precise_gradients=True)
    with pytest.raises(
        ConfigError, match="precise_gradients is true, but attention_backend is lev"
    ):
        parse("attention_backend: levanter\nattention_precise_gradients: true")


def test_help_lists_the_keys(parse, capsys):
    with pytest.raises(SystemExit):
        parse("", "--help")
    text = capsys.readouterr().out
    assert "--attention_backend" in text and "--attention_deterministic" in text
    assert "--model.num_layers" in text


REQUIRED_FIELDS = {
    "eval_lm": "",
    "export_lm_to_hf": "trainer: {}\ncheckpoint_path: folder\noutput_dir: folder",
    "lora_dpo": "",
    "lora_lm": "initialize_from_hf: folder",
    "perplexity_gap": "model_a: {checkpoint_path: a}\nmodel_b: {checkpoint_path: b}",
    "sample_lm": "",
    "train_asr": "data: {id: folder}",
    "train_dpo": "",
    "viz_logprobs": "checkpoint_path: folder",
}


@pytest.mark.parametrize("name", REQUIRED_FIELDS)
def test_every_main_takes_the_key(parse, name):
    main = importlib.import_module(f"levanter.main.{name}").main
    kind = next(iter(inspect.get_annotations(main).values()))
    config = parse(f"attention_backend: flash\n{REQUIRED_FIELDS[name]}", kind=kind)
    assert isinstance(config, kind) and config.attention_backend == "flash"


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_parse(path):
    kind = SampleLmConfig if path.stem.startswith("sample") else TrainLmConfig
    config = levanter.config.parse(kind, path, [])
    assert config.attention_backend == "auto"
    if path.stem in ("llama_900m_saved_attention", "long_context"):
        saved = config.model.gradient_checkpointing.save_block_internals
        assert saved == [checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP]
