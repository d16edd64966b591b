"""`levattn explain` and `levattn bench` on real Levanter configs."""

import json
import socket

import pytest
import yaml

from levattn import cli, decision_log, settings

LLAMA_70B = {
    "type": "llama",
    "max_seq_len": 8192,
    "hidden_dim": 8192,
    "intermediate_dim": 28672,
    "num_layers": 80,
    "num_heads": 64,
    "num_kv_heads": 8,
}
TINY = {"max_seq_len": 128, "hidden_dim": 64, "num_layers": 2, "num_heads": 2}


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Runs a subcommand on a config, and returns its exit status and what it printed."""
    monkeypatch.setattr(socket.socket, "connect", lambda *to: pytest.fail(f"connected to {to}"))

    def run(name, *arguments, model=LLAMA_70B, **keys):
        trainer = {"mp": "p=f32,c=bfloat16", "train_batch_size": 2, **keys.pop("trainer", {})}
        config = {"attention_backend": "auto", "model": model, "trainer": trainer, **keys}
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump({k: v for k, v in config.items() if v is not None}))
        status = cli.main([name, str(path), *arguments])
        printed = capsys.readouterr()
        return status, printed.err if status == 2 else printed.out

    yield run
    settings.enable(None)


def calls(command, *arguments, **keys):
    status, output = command("explain", "--json", *arguments, **keys)
    assert status == 0, output
    return [(call["backend"], call["call"]) for call in json.loads(output)["calls"]]


@pytest.mark.parametrize(
    ("device", "backend"), [("H100", "flash"), ("v100", "reference"), ("tpu", "levanter")]
)
def test_a_70b_model_on_other_hardware(command, device, backend):
    decision_log.reset()
    call = "bfloat16 q[2,8192,64,128] kv_heads=8 causal packed"
    assert calls(command, "--device", device) == [(backend, call)]
    assert decision_log.decisions() == []


def test_the_kernel_is_named(command):
    assert "flash runs its hopper kernel" in command("explain", "--device", "h100")[1]
    (call,) = json.loads(command("explain", "--device", "a100", "--json")[1])["calls"]
    assert (call["backend"], call["kernel"]) == ("flash", "ampere")


def test_shapes_are_one_devices_share_of_a_microbatch(command):
    trainer = {"train_batch_size": 1024, "per_device_parallelism": 4}
    trainer["mesh"] = {"axes": {"model": 8}}
    _, output = command("explain", "--device", "h100", "--devices", "512", trainer=trainer)
    assert "A microbatch of 256 on 512 devices (data 64 x model 8)" in output
    assert "using flash for bfloat16 q[4,8192,8,128] kv_heads=1 causal packed" in output


def test_overrides_apply_and_a_run_that_would_stop_fails(command):
    overrides = ["--attention_backend", "cudnn", "--trainer.mp", "f32", "--train_seq_len=512"]
    status, output = command("explain", "--device", "h100", *overrides)
    assert status == 1
    assert "cudnn cannot serve float32 q[2,512,64,128]" in output
    assert "Fix: cast q to bfloat16" in output


def test_a_config_without_the_key_is_said_to_be_stock(command):
    data = {"block_cross_document_attention": False}
    status, output = command("explain", "--devices", "1", attention_backend=None, data=data)
    assert status == 0 and "the run is stock Levanter" in output and "causal on " in output


def test_each_distinct_call_is_listed_once(command):
    model = TINY | {"type": "olmo3", "num_layers": 8, "num_kv_heads": 2, "sliding_window": 32}
    found = calls(command, "--device", "h100", model=model)
    assert ["window=32" in call for _, call in found] == [True, False]


def test_speech_models(command):
    data = {"train_urls": ["speech.jsonl"]}
    found = calls(command, "--device", "h100", "--main", "train_asr", model=None, data=data)
    assert len(found) == 3 and any("kv_len=1500" in call for _, call in found)


def test_the_hugging_face_config_replaces_the_model(command, tmp_path):
    hub = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9}
    (tmp_path / "config.json").write_text(json.dumps(hub | {"num_key_value_heads": 3}))
    keys = {"initialize_from_hf": str(tmp_path), "use_hf_model_config": True, "train_seq_len": 64}
    assert "q[2,64,9,64] kv_heads=3" in calls(command, "--devices", "1", **keys)[0][1]


@pytest.mark.parametrize(
    ("arguments", "keys", "words"),
    [
        (["--device", "h10"], {}, "unknown device 'h10'. Valid names: v100"),
        ([], {"attention_backend": "flsh"}, "Did you mean 'flash'?"),
        ([], {"modle": {}}, "modle"),
        (["--devices", "3"], {}, "train_batch_size is 2, which 3 data-parallel devices"),
        (["--devices", "3"], {"trainer": {"mesh": {"axes": {"model": 2}}}}, "--devices 3"),
        (["--train_seq_len", "9000"], {}, "9000"),
    ],
)
def test_mistakes_get_one_line(command, arguments, keys, words):
    status, message = command("explain", "--device", "cpu", *arguments, **keys)
    assert status == 2 and words in message and message.count("\n") == 1


def test_a_missing_file_is_named(capsys):
    assert cli.main(["explain", "nowhere.yaml"]) == 2
    assert "no config file nowhere.yaml" in capsys.readouterr().err


def test_an_empty_file_is_named(capsys, tmp_path):
    (tmp_path / "run.yaml").write_text("\n")
    assert cli.main(["explain", str(tmp_path / "run.yaml")]) == 2
    assert "run.yaml is empty" in capsys.readouterr().err


def test_bench_times_and_checks_each_backend(command):
    model = TINY | {"type": "llama", "num_kv_heads": 1}
    arguments = ["--devices", "1", "--trainer.mp", "f32", "--document-length", "30", "--json"]
    status, output = command("bench", *arguments, model=model)
    (call,) = json.loads(output)["calls"]
    assert status == 0 and call["call"] == "float32 q[2,128,2,32] kv_heads=1 causal packed"
    assert any("float32" in reason for reason in call["backends"]["cudnn"]["declined"])
    for name in ("reference", "levanter"):
        result = call["backends"][name]
        assert result["milliseconds"] > 0 and result["scratch_bytes"] > 0
        assert 0 < result["error"] < 1e-2


def test_bench_prints_a_table_and_checks_dropout_too(command):
    model = TINY | {"type": "olmo2", "num_kv_heads": 1, "attention_dropout": 0.2}
    arguments = ["--devices", "1", "--only", "reference", "--only", "cudnn"]
    _, output = command("bench", *arguments, model=model)
    _, headline, header, reference, *declined = output.splitlines()
    assert "dropout=0.2" in headline and "fwd+bwd ms" in header
    assert reference.startswith("reference") and "above the tolerance" not in reference
    assert any(line.startswith("cudnn declined: cannot draw dropout") for line in declined)


def test_a_context_shards_call_is_explained_and_timed(command):
    mesh = {"axes": {"data": -1, "context": 2}, "compute_mapping": {"position": "context"}}
    model = TINY | {"type": "llama", "num_heads": 1, "num_kv_heads": 1}
    arguments, keys = ["--devices", "2"], {"model": model, "trainer": {"mesh": mesh}}
    assert (
        "gather, as 2 shards do not divide the 1 heads" in command("explain", *arguments, **keys)[1]
    )
    (call,) = json.loads(command("bench", *arguments, "--only", "flash", "--json", **keys)[1])[
        "calls"
    ]
    assert call["backends"]["flash"]["within_tolerance"]

    status, output = command("explain", *arguments, "--attention_context_strategy", "halo", **keys)
    assert status != 0 and "the call has no window" in output


def test_a_sampling_config_is_explained_and_timed(command):
    engine = {
        "max_seq_len": 64,
        "page_size": 16,
        "max_seqs": 4,
        "max_seqs_in_prefill": 4,
        "max_prefill_size": 32,
    }
    keys = {"model": TINY | {"type": "llama", "num_kv_heads": 1}, "engine": engine}
    arguments = ["--main", "sample_lm", "--devices", "1"]
    shapes = [f"paged bfloat16 q[{tokens},2,32] kv_heads=1 page_size=16" for tokens in (32, 4)]
    assert calls(command, *arguments, "--device", "h100", **keys) == [("flash", s) for s in shapes]
    _, output = command(
        "bench", *arguments, "--json", "--only=flash", "--only=cudnn", "--only=levanter", **keys
    )
    for call in json.loads(output)["calls"]:
        assert call["backends"]["flash"]["within_tolerance"]
        assert call["backends"]["levanter"]["milliseconds"] > 0
        assert call["backends"]["cudnn"] == {"declined": ["has no paged attention"]}


def test_an_evaluation_config_is_recognised_and_explained(command):
    keys = {"max_eval_length": 1024, "trainer": {"per_device_eval_parallelism": 3}}
    status, output = command("explain", "--device", "gh200", **keys)
    assert status == 2 and "Fix: pass --main eval_lm" in output
    assert calls(command, "--device", "gh200", "--main", "eval_lm", **keys) == [
        ("flash", "bfloat16 q[3,1024,64,128] kv_heads=8 causal packed")
    ]


def test_a_lora_config_gets_its_checkpoints_shape(command, tmp_path):
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))
    keys = {"model": None, "initialize_from_hf": str(tmp_path), "train_seq_len": 256}
    status, output = command("explain", "--device", "l40s", **keys)
    assert status == 2 and "Fix: pass --main lora_lm" in output
    assert calls(command, "--device", "l40s", "--main", "lora_lm", **keys) == [
        ("flash", "bfloat16 q[2,256,6,16] kv_heads=2 causal packed")
    ]


def test_repeated_work_is_pointed_out(command):
    model = LLAMA_70B | {"hidden_dim": 3584, "num_heads": 28, "num_kv_heads": 4}
    _, output = command(
        "explain", "--device", "h100", model=model, trainer={"mesh": {"axes": {"model": 8}}}
    )
    assert (
        "8 devices repeat the same work, as the axis 'model' of 8 does not divide the heads, 28"
        in output
    )
