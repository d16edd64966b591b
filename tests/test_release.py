"""What the user docs of each release show, used as they show it.

Programs and stored files depend on these. A break needs an upgrade step in docs/changes.md.
"""

import json
import logging
import os
import pickle
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log

ROOT = Path(__file__).parents[1]
X = np.random.default_rng(0).standard_normal((2, 16, 2, 8)).astype(np.float32)


def python(*arguments, folder=None, **variables):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "LEVATTN_DOCTOR_TIMEOUT": "200"} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def levattn_command(*arguments):
    """The exit status of the installed `levattn`, run in this process."""
    (script,) = metadata.entry_points(group="console_scripts", name="levattn")
    return script.load()(list(map(str, arguments)))


def test_attention_with_all_its_keywords():
    out = levattn.attention(
        q=X,
        k=X,
        v=np.ones_like(X),
        causal=True,
        causal_offset=np.array([0, 1]),
        window=8,
        bidirectional_window=6,
        segment_ids=(np.arange(16) // 8, np.arange(16) // 8),
        mask=np.ones((16, 16), bool),
        bias=np.zeros((1, 2, 16, 16), np.float32),
        scale=0.0,
        soft_cap=30.0,
        sinks=np.zeros(2),
        dropout_rate=0.0,
        dropout_key=jax.random.key(0),
        deterministic=True,
        precision="highest",
        spec=jax.P(),
        backend=["cudnn", levattn.AttentionBackend.AUTO],
    )
    seen = np.minimum(np.arange(16) % 8 + 1, 7)  # equal weights, and the sink takes one
    assert isinstance(out, jax.Array) and out.shape == X.shape
    np.testing.assert_allclose(out[0, :, 0, 0], seen / (seen + 1), rtol=1e-6)


def test_the_backends_names_and_their_error():
    names = {backend.name: backend for backend in levattn.AttentionBackend}
    for name in ("auto", "flash", "cudnn", "reference", "levanter"):
        assert names[name.upper()] == name
    with pytest.raises(levattn.BackendUnavailableError) as caught:
        levattn.attention(X, X, X, backend="levanter")
    assert isinstance(caught.value, ValueError)


def test_enable_and_the_decision_log(caplog):
    heard = []
    decision_log.add_listener(heard.append)
    levattn.enable(backend=["cudnn", "reference"], deterministic=True)
    levattn.attention(X[:, :5], X, X, causal=True)
    decision = decision_log.decisions()[-1]
    assert heard == [decision] and decision.backend == "reference"
    assert {backend for backend, _ in decision.passed_over} == {"cudnn"}
    assert all(each.reason and each.fix for _, each in decision.passed_over)
    assert str(decision.problem) == "float32 q[2,5,2,8] kv_heads=2 kv_len=16 causal deterministic"
    assert [r.name for r in caplog.records if r.levelno >= logging.INFO] == ["levattn"]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_remat_names(backend):
    def loss(q):
        return levattn.attention(q, q, q, backend=backend).sum()

    program = str(jax.make_jaxpr(jax.grad(loss))(X))
    assert "name=attention_output" in program and "name=attention_lse" in program


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_weights_that_a_dropout_key_drops(backend):
    identity = np.tile(np.eye(16, dtype=jnp.bfloat16)[None, :, None], (2, 1, 2, 1))
    zeros, key = np.zeros_like(identity), jax.random.key(7)
    out = levattn.attention(
        zeros[:, :4], zeros, identity, dropout_rate=0.5, dropout_key=key, backend=backend
    )
    kept = np.packbits(np.asarray(out) != 0).tobytes().hex()
    assert kept == "9bd0ba12db0d01e33dba5ce415d6ede871100edd9f8443a21b63b4d7a05e2b1c"


@pytest.mark.parametrize(
    "later_keys",
    [b"", b"Vattention_precise_gradients\nI00\nsVattention_context_strategy\nVauto\ns"],
)
def test_a_pickled_config_loads_and_its_run_follows_its_keys(caplog, monkeypatch, later_keys):
    tracker = pytest.importorskip("levanter.tracker")
    from levanter import trainer
    from levanter.grug import attention as grug
    from levanter.tracker.json_logger import JsonLoggerTracker

    config = pickle.loads(
        b"clevattn.plugin.config\n_unpickle\n(clevanter.main.train_lm\nTrainLmConfig\n"
        b"(dVattention_backend\n(lVcudnn\naVreference\nasVattention_deterministic\nI01\ns"
        + later_keys
        + b"Vtrainer\nclevanter.trainer\nTrainerConfig\n(tRstR."
    )
    assert config.attention_backend == ["cudnn", "reference"] and config.attention_deterministic
    monkeypatch.setattr(trainer.TrainerConfig, "initialize", lambda _: None)
    monkeypatch.setattr(tracker, "log_configuration", lambda _: None)
    trainer.initialize(config)
    with caplog.at_level(logging.INFO), tracker.current_tracker(JsonLoggerTracker()):
        jax.eval_shape(lambda x: grug.attention(x, x, x, None), X[:, :7])
    assert decision_log.decisions()[-1].problem.deterministic
    assert '"attention/backend": "reference"' in caplog.text
    assert '"attention/decisions": "levattn: using reference' in caplog.text


@pytest.fixture
def config_file(tmp_path):
    pytest.importorskip("levanter")
    path = tmp_path / "run.yaml"
    path.write_text(
        "attention_backend: [cudnn, auto]\n"
        "attention_deterministic: true\n"
        "model: {type: llama, max_seq_len: 64, hidden_dim: 32, num_heads: 2, num_kv_heads: 1}\n"
        "trainer: {train_batch_size: 2, mp: 'p=f32,c=bfloat16'}\n"
    )
    return path


def test_explain_and_both_yaml_keys(config_file, capsys):
    flags = ["--json", "--device", "h100", "--devices", "2", "--main", "train_lm"]
    assert levattn_command("explain", config_file, *flags, "--model.num_layers", "1") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["has_key"], report["microbatch"], report["mesh"]["data"]) == (True, 2, 2)
    (call,) = report["calls"]
    assert call["call"] == "bfloat16 q[1,64,2,16] kv_heads=1 causal packed deterministic"
    assert (call["backend"], call["kernel"]) == ("flash", "hopper")
    assert call["device"] == "NVIDIA H100 (sm_90)"
    assert {"backend", "reason", "fix"} <= set(call["passed_over"][0])


def test_bench(config_file, capsys):
    flags = ["--json", "--only", "flash", "--only", "cudnn", "--document-length", "9"]
    assert levattn_command("bench", config_file, *flags, "--devices", "1", "--main=train_lm") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["document_length"] == 9 and report["device"]
    (call,) = report["calls"]
    assert call["call"].startswith("bfloat16") and call["backends"]["cudnn"]["declined"]
    keys = {"milliseconds", "scratch_bytes", "error", "within_tolerance"}
    assert keys <= set(call["backends"]["flash"])


@pytest.mark.thorough
def test_doctor_as_a_module_and_the_variables_that_it_shows():
    variables = {"LEVATTN_DISABLE": "1", "LEVATTN_CPU_KERNEL": "portable"}
    done = python("-m", "levattn", "doctor", "--json", "--require", "flash", **variables)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    topics = "jax devices driver cudnn_library build flash cudnn reference hook levanter"
    assert {*topics.split(), "transformer_engine"} <= set(report)
    assert {"topic", "summary", "state", "problems"} <= set(report["flash"])
    assert "portable" in report["flash"]["summary"] and report["hook"]["state"] == "inactive"


def test_the_variables_that_steer_selection():
    program = """if True:
        import jax, levattn.decision_log
        x = jax.ShapeDtypeStruct((1, 4, 1, 8), "float32")
        jax.eval_shape(lambda x: levattn.attention(x, x, x, backend="flash"), x)
        print(levattn.decision_log.decisions()[0].environment.gpu_kernel)
        """
    # The probe would find that there is no such CPU kernel.
    variables = {"LEVATTN_SKIP_PROBE": "1", "LEVATTN_CPU_KERNEL": "none"}
    done = python("-c", program, LEVATTN_GPU_KERNEL="ampere", **variables)
    assert done.stdout.split() == ["ampere"], done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LEVATTN_CUDA": "maybe"}, "LEVATTN_CUDA is 'maybe'"),
        ({"LEVATTN_CUDA": "ON", "LEVATTN_CUDA_ARCHITECTURES": "70"}, "holds '70'|no working nvcc"),
    ],
)
def test_the_variables_that_steer_the_build(variables, message, tmp_path):
    pybind11, cmake = pytest.importorskip("pybind11"), pytest.importorskip("cmake")
    defines = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    done = python("-m", cmake.__name__, "-S", ROOT, "-B", tmp_path, *defines, **variables)
    assert any(words in done.stderr for words in message.split("|")), done.stderr


def test_the_cuda_extra():
    assert "cuda" in metadata.metadata("levattn").get_all("Provides-Extra")


def test_the_launcher_and_the_demos_programs(tmp_path):
    pytest.importorskip("draccus")
    assert python("-m", "levattn.launch", "levattn.demo.corpus", folder=tmp_path).returncode == 0
    assert (tmp_path / "runs/stdlib/train.jsonl").stat().st_size > 0
    assert "config" in python("-m", "levattn.demo", "--help").stdout
