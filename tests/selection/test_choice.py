"""Which backend a call gets, and why, on machines that are described and need not be here."""

import dataclasses
import re

import jax
import pytest

from levattn import AttentionBackend, request
from levattn.backends import flash, reference
from levattn.machines import packages
from levattn.machines.described import MACHINES
from levattn.machines.native import Build, LoadFailure
from levattn.machines.nvidia import Driver
from levattn.objection import Objection
from levattn.problem import LLAMA_LAYER
from levattn.problem.record import FEATURES
from support.cases import CASES, MAY_DECLINE, drawn, problem_of
from support.choices import STOCK, select

H100 = MACHINES["h100"]
NO_MODULE = LoadFailure(absent=True, error="ModuleNotFoundError: No module named 'levattn._native'")
UNREGISTERED = tuple(
    ("Problem", name, "No registered implementation for custom call to f")
    for name in ("hopper", "ampere")
)
EXACT = {"dtype": "float32", "precision": "highest"}
"""A call that no fused GPU kernel takes."""


def machine(name="h100", **changes):
    return dataclasses.replace(MACHINES[name], **changes)


def built(**changes):
    return dataclasses.replace(H100.build, **changes)


def decide(environment=H100, backend="auto", objections=(), stock=None, **changes):
    problem = dataclasses.replace(LLAMA_LAYER, **changes)
    return select(problem, environment, backend, objections=objections, stock=stock)


def reasons(decision, backend):
    return "\n".join(str(objection) for name, objection in decision.passed_over if name == backend)


def assert_mentions(text, *fragments):
    assert [fragment for fragment in fragments if fragment not in text] == [], text


def test_hopper_takes_flash_with_nothing_to_explain():
    assert str(decide()) == (
        "levattn: using flash for bfloat16 q[8,4096,32,128] kv_heads=8 causal packed "
        "on NVIDIA H100 (sm_90)"
    )


def test_exact_float32_falls_to_the_reference_with_the_value_and_the_fix():
    assert str(decide(**EXACT)).splitlines() == [
        "levattn: using reference for float32 q[8,4096,32,128] kv_heads=8 causal packed "
        "on NVIDIA H100 (sm_90)",
        "  flash: has float32 products only as precise as TF32, got precision highest. "
        "Fix: leave precision and jax_default_matmul_precision unset",
        "  cudnn: needs bfloat16 or float16, got float32. "
        "Fix: cast q to bfloat16, as `trainer.mp: p=f32,c=bfloat16` does",
    ]


@pytest.mark.parametrize(
    ("precision", "backend"),
    [
        *((name, "flash") for name in (None, "default", "high", "tensorfloat32", "TF32_TF32_F32")),
        *((name, "reference") for name in ("float32", ("default", "highest"), "BF16_BF16_F32_X3")),
    ],
)
def test_float32_takes_flash_up_to_tf32_and_says_what_it_computes(precision, backend):
    decision = decide(dtype="float32", precision=precision)
    assert decision.backend == backend
    assert ("scaled float16 products" in str(decision)) == (backend == "flash")


def test_a_feature_that_a_backend_does_not_declare_is_an_objection(monkeypatch):
    assert set(FEATURES) == reference.DENSE.honours
    for each in flash.DENSE:
        monkeypatch.setitem(vars(each), "honours", each.honours - {"window"})
    assert decide().backend == "flash"
    assert reasons(decide(window=9), "flash") == "does not honour window, got 9"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_every_fix_can_be_acted_on(name):
    """Only a call that has stopped is sent to another backend, and each of its lines has a fix."""
    problem = problem_of(drawn(name)[0])
    for here in MACHINES.values():
        assert not re.search(r"Fix: .*(auto|reference)", str(select(problem, here, request.AUTO)))
        stopped = select(problem, here, request.parse("flash,cudnn"))
        assert stopped.backend or all("Fix: " in line for line in str(stopped).splitlines()[1:])


@pytest.mark.parametrize("name", MACHINES)
def test_a_card_that_we_have_not_tested_is_said_to_be_so(name):
    is_tested = name in ("h100", "h200", "gh200", "cpu")
    assert ("`levattn check` tests" in str(decide(machine(name)))) != is_tested


@pytest.mark.parametrize(
    ("name", "architectures", "switch", "kernel"),
    [
        ("a100", "80,90a", "", "ampere"),
        ("l4", "80,90a", "", "ampere"),
        ("l4", "86", "auto", "ampere"),
        ("h100", "80,90a", "", "hopper"),
        ("h100", "80,90a", "auto", "hopper"),
        ("h100", "80,90a", "hopper", "hopper"),
        ("h100", "80,90a", "ampere", "ampere"),
        ("h100", "90a", "", "hopper"),
        ("h100", "80", "", "ampere"),
        ("h100", "90", "", "ampere"),
        ("b200", "80,90a", "", "ampere"),
        ("rtx5090", "90a,120", "ampere", "ampere"),
    ],
)
def test_the_gpu_the_build_and_the_switch_pick_the_kernel(name, architectures, switch, kernel):
    build = built(architectures=tuple(architectures.split(",")))
    here = machine(name, build=build, gpu_kernel=switch)
    assert decide(here, "flash").implementation.name == kernel


@pytest.mark.parametrize(
    ("environment", "fragments"),
    [
        (machine(gpu_kernel="hoper"), ["'hoper'", "auto, ampere or hopper"]),
        (machine("a100", gpu_kernel="hopper"), ["'hopper'", "sm_80", "unset LEVATTN_GPU_KERNEL"]),
        (machine(gpu_kernel="hopper", build=built(architectures=("80",))), ["build for sm_90a"]),
    ],
)
def test_a_kernel_that_cannot_run_is_not_swapped_for_another(environment, fragments):
    decision = decide(environment)
    assert decision.backend == "cudnn"
    assert_mentions(reasons(decision, "flash"), *fragments)


@pytest.mark.parametrize(
    ("changes", "on_blackwell"),
    [
        ({}, "cudnn"),
        ({"causal": False}, "cudnn"),
        ({"window": 1024}, "cudnn"),
        ({"packed": True}, "cudnn"),
        ({"packed": True, "window": 512, "has_sinks": True}, "cudnn"),
        ({"head_size": 192}, "cudnn"),
        ({"shifted": True}, "flash"),
        ({"causal": False, "bidirectional_window": 64}, "flash"),
        ({"soft_cap": 50.0}, "flash"),
        ({"head_size": 256}, "flash"),
        ({"deterministic": True}, "flash"),
    ],
)
def test_sm_10x_alone_prefers_cudnn_for_what_it_takes_natively(changes, on_blackwell):
    names = ["a100", "l4", "h100", "rtx5090", "b200"]
    taken = [decide(machine(name), **{"packed": False, **changes}).backend for name in names]
    assert taken == ["flash"] * 4 + [on_blackwell]


def test_blackwell_says_why_cudnn_was_passed_over():
    decision = decide(machine("b200", cudnn_version=None), packed=False)
    assert decision.backend == "flash"
    assert "cannot load the cuDNN library" in reasons(decision, "cudnn")


def test_blackwell_keeps_the_order_of_a_list():
    assert decide(machine("b200"), ["flash", "auto"], packed=False).backend == "flash"


def test_a_cpu_takes_flash_for_all_but_float64():
    assert decide(machine("cpu"), dtype="float32", has_bias=True, head_size=512).backend == "flash"
    assert decide(machine("cpu"), dtype="float64").backend == "reference"


@pytest.mark.parametrize(
    "changes",
    [
        {"build": NO_MODULE},
        {"failed_probes": (("Problem", "cpu", "wrong"),)},
        {"build": Build(cuda=False, ffi_version=(0, 5)), "ffi_version": (0, 4)},
    ],
)
def test_a_machine_with_no_gpu_is_not_sent_for_nvcc(changes):
    text = reasons(decide(machine("cpu", **changes)), "flash")
    assert "--force-reinstall" in text and "nvcc" not in text


@pytest.mark.parametrize("name", ["a100", "l4", "h100", "b200", "rtx5090"])
def test_cudnn_stands_in_from_ampere_on(name):
    assert decide(machine(name, build=NO_MODULE)).backend == "cudnn"


@pytest.mark.parametrize(("name", "capability"), [("v100", "sm_70"), ("t4", "sm_75")])
def test_older_gpus_get_the_reference(name, capability):
    decision = decide(machine(name))
    assert decision.backend == "reference"
    assert capability in reasons(decision, "flash")
    assert capability in reasons(decision, "cudnn")


def test_a_tpu_is_left_to_levanter_if_the_call_came_from_it():
    assert decide(machine("tpu"), stock=STOCK).backend == "levanter"
    assert decide(machine("tpu")).backend == "reference"


def test_a_tpu_computes_precise_gradients_with_the_reference():
    decision = decide(machine("tpu"), stock=STOCK, precise_gradients=True)
    assert decision.backend == "reference"
    assert "has no precise gradients" in reasons(decision, "levanter")


def test_a_family_that_fails_its_probe_leaves_the_call_to_the_next():
    decision = decide(machine(failed_probes=(("Problem", "hopper", "wrong"),)), "flash")
    assert decision.implementation.name == "ampere"
    assert "its hopper kernel failed" in reasons(decision, "flash")


def test_other_gpus_get_the_reference():
    decision = decide(machine("cpu", platform="rocm", device_kind="AMD MI300X"))
    assert decision.backend == "reference"
    assert "rocm" in reasons(decision, "cudnn")


def test_every_objection_is_given_not_only_the_first():
    decision = decide(machine("v100"), **EXACT, head_size=512, soft_cap=50.0)
    assert_mentions(reasons(decision, "cudnn"), "sm_70", "float32", "512", "soft cap, got 50.0")
    assert_mentions(reasons(decision, "flash"), "sm_70", "highest", "512")


def test_a_named_backend_gives_the_same_reasons_and_never_falls_back():
    named, auto = decide(backend="flash", **EXACT), decide(**EXACT)
    assert named.backend is None
    assert reasons(named, "flash") == reasons(auto, "flash") != ""


def test_a_list_is_tried_in_its_order_and_no_further():
    assert decide(backend=["cudnn", "flash"]).backend == "cudnn"
    assert decide(backend=["cudnn", "flash"], soft_cap=50.0).backend == "flash"
    assert decide(backend=["flash", "cudnn"], **EXACT).backend is None
    assert decide(backend=["cudnn", "auto"], **EXACT).backend == "reference"


def test_plain_arrays_cannot_go_to_levanter():
    assert "plain arrays" in reasons(decide(backend="levanter"), "levanter")


def test_an_argument_that_we_do_not_know_is_never_dropped():
    unknown = [Objection("does not know the argument 'alibi'", "upgrade")]
    assert decide(stock=STOCK, objections=unknown).backend == "levanter"
    assert decide(backend="reference", stock=STOCK, objections=unknown).backend is None


def test_determinism_is_not_dropped_by_handing_the_call_back():
    unknown = [Objection("does not know the argument 'alibi'", "upgrade")]
    call = {"stock": STOCK, "deterministic": True}
    for decision in (decide(objections=unknown, **call), decide(backend="levanter", **call)):
        assert decision.backend is None
        assert "cannot promise a deterministic backward" in reasons(decision, "levanter")
    assert decide(machine(xla_deterministic=True), "levanter", **call).backend == "levanter"
    assert decide(machine("tpu"), **call).backend == "levanter"


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        ({"build": NO_MODULE}, ["not installed", "pip install"]),
        ({"build": LoadFailure(False, "ImportError: undefined symbol: f")}, ["symbol: f"]),
        ({"build": Build(cuda=False)}, ["without CUDA", "nvcc", "pip install"]),
        (
            {
                "build": built(ffi_version=(0, 5), jaxlib="0.12.0"),
                "ffi_version": (0, 4),
                "jaxlib": "0.11.1",
            },
            ["FFI version 0.5 (jaxlib 0.12.0)", "jaxlib 0.11.1 has 0.4"],
        ),
        (
            {"driver": Driver(version="535.104.05", cuda=(12, 2))},
            ["sm_90a", "CUDA 13.0", "NVIDIA H100", "driver 535.104.05 (CUDA 12.2)"],
        ),
        ({"build": built(architectures=("100a",))}, ["sm_100a", "CUDA 13.0", "sm_90", "580.65"]),
        (
            {"failed_probes": UNREGISTERED},
            ["not registered for cuda", "custom call to f"],
        ),
    ],
    ids=["absent", "damaged", "no-cuda", "newer-ffi", "old-driver", "architecture", "unregistered"],
)
def test_a_broken_flash_install_is_named_and_cudnn_stands_in(changes, fragments):
    decision = decide(machine(**changes))
    assert decision.backend == "cudnn"
    assert_mentions(reasons(decision, "flash"), *fragments)


def test_older_ffi_headers_and_a_driver_of_the_same_major_version_are_fine():
    build = built(ffi_version=(0, 3), toolkit="13.2")
    assert decide(machine(build=build, ffi_version=(0, 4))).backend == "flash"


@pytest.mark.parametrize(("name", "capability"), [("t4", "sm_75"), ("rtx5090", "sm_120")])
def test_a_hopper_build_on_another_gpu_lists_both_sides(name, capability):
    decision = decide(machine(name, build=built(architectures=("90a",))))
    assert_mentions(reasons(decision, "flash"), "sm_90a", capability, "driver 580", "CUDA 13.0")


@pytest.mark.parametrize(
    ("name", "architecture", "wanted"),
    [("a100", "86", "80"), ("l4", "90a", "89"), ("h100", "100", "90a"), ("b200", "120", "100")],
)
def test_a_build_for_later_gpus_gets_the_list_to_build_with(name, architecture, wanted):
    decision = decide(machine(name, build=built(architectures=(architecture,))))
    assert decision.backend == "cudnn"
    assert f"LEVATTN_CUDA_ARCHITECTURES={wanted} " in reasons(decision, "flash")


def test_ptx_needs_a_driver_as_new_as_the_toolkit():
    newer = built(toolkit="13.2")
    text = reasons(decide(machine("b200", build=newer), "flash"), "flash")
    assert_mentions(text, "only PTX", "CUDA 13.2", "(CUDA 13.0)", "ARCHITECTURES=100 ")
    assert decide(machine("l4", build=newer)).backend == "flash"
    listed = built(toolkit="13.2", architectures=("80", "100"))
    assert decide(machine("b200", build=listed), "flash").backend == "flash"


@pytest.mark.parametrize(
    ("environment", "changes", "fragment"),
    [
        (machine(cudnn_version=None), {}, "cannot load the cuDNN library"),
        (machine(cudnn_version=91001), {}, "9.10.1"),
        (machine(cudnn_version=90100), {"window": 128, "packed": False}, "9.1.0"),
        (machine("b200", compute_capability=(10, 3), cudnn_version=91002), {}, "9.10.2"),
        (
            machine(failed_probes=(("Problem", "cudnn", "libnvrtc.so: not found"),)),
            {"packed": False},
            "libnvrtc.so",
        ),
        (machine("a100"), {"head_size": 256}, "at most 128, got 256"),
        (machine("b200"), {"head_size": 256}, "at most 128, got 256"),  # only backward fails
        (H100, {"dropout_rate": 0.1}, "rate of 0.1"),
        (H100, {"has_bias": True}, "bias"),
        (H100, {"has_alibi": True}, "ALiBi"),
        (machine("a100"), {"return_lse": True}, "at most 126 for the gradient of the log-sum-exp"),
        (H100, {"deterministic": True}, "--xla_gpu_exclude_nondeterministic_ops"),
        (machine("a100", xla_deterministic=True), {"deterministic": True}, "cannot promise"),
        (machine("a100"), {"q_len": 32768, "kv_len": 32768}, "dense mask of 16.00 GiB"),
        (H100, {"batch": 128, "packed": False}, "2^31"),
        (H100, {"batch": 65536, "q_len": 1, "kv_len": 1, "heads": 8, "packed": False}, "65536"),
    ],
)
def test_cudnn_declines_what_it_would_get_wrong(environment, changes, fragment):
    decision = decide(environment, "cudnn", **changes)
    assert decision.backend is None
    assert fragment in reasons(decision, "cudnn")


@pytest.mark.parametrize(
    ("environment", "changes", "route"),
    [
        (H100, {"batch": 1, "q_len": 65536, "kv_len": 65536, "window": 2048}, "cudnn-packed"),
        (
            machine("b200", cudnn_version=92300),
            {"head_size": 256, "value_size": 256},
            "cudnn-packed",
        ),
        (H100, {"has_mask": True}, "cudnn"),
        (machine(build=NO_MODULE), {}, "cudnn"),
        (machine("rtx5090"), {}, "cudnn"),
    ],
)
def test_packed_rows_take_cudnns_packed_layout_where_it_serves(environment, changes, route):
    assert decide(environment, "cudnn", **changes).implementation.name == route


def test_a_v100_is_never_sent_to_cuda_13():
    assert packages.cuda_major(MACHINES["v100"].driver, "jax_cuda13_plugin") == 12
    assert packages.cuda_major(MACHINES["t4"].driver, None) == 13


def test_cudnn_is_deterministic_on_hopper_under_the_flag():
    assert decide(machine(xla_deterministic=True), "cudnn", deterministic=True).backend == "cudnn"


def test_an_idle_gpu_is_the_reason_given():
    idle = Objection("JAX's CUDA plugin is not installed", "pip install it")
    decision = decide(machine("cpu", idle_gpu=idle))
    assert reasons(decision, "flash") == reasons(decision, "cudnn") == str(idle)


def test_whoever_hides_the_gpu_gets_the_cpu_kernel():
    hidden = Objection("JAX_PLATFORMS is 'cpu'", "unset JAX_PLATFORMS")
    decision = decide(machine("cpu", hidden_gpu=hidden), ["cudnn", "flash"])
    assert decision.backend == "flash" and reasons(decision, "cudnn") == str(hidden)


def test_on_a_cpu_flash_takes_every_call_that_is_more_than_a_copy():
    copies = {"length-1", "one-key", "one-key-partly-hidden"}
    for name, case in CASES.items():
        decision = select(problem_of(case.draw()[0]), machine("cpu"), request.AUTO)
        assert decision.implementation.name == ("one-key" if name in copies else "cpu"), name


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"build": NO_MODULE}, "is not installed. Fix: in levattn's source, run `pip install"),
        ({"idle_gpu": Objection("the GPU is idle", "wake it")}, "the GPU is idle"),
    ],
)
def test_on_a_cpu_flash_says_why_it_is_passed_over(changes, fragment):
    decision = decide(machine("cpu", **changes))
    assert decision.backend == "reference"
    assert fragment in reasons(decision, "flash")


@pytest.mark.parametrize("name", CASES)
def test_backends_decline_only_what_they_may(name):
    problem = problem_of(drawn(name)[0])
    pairs = [(b, gpu) for b in MAY_DECLINE for gpu in ("a100", "l4", "h100", "b200", "rtx5090")]
    for backend, device in [*pairs, ("flash", "cpu")]:
        decision = select(problem, MACHINES[device], request.parse(backend))
        excused = MAY_DECLINE[backend](problem, MACHINES[device])
        assert decision.backend == backend or excused, str(decision)
    for environment in MACHINES.values():
        assert select(problem, environment, request.AUTO).backend is not None


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" Flash ", "flash"),
        ("CUDNN", "cudnn"),
        (AttentionBackend.REFERENCE, "reference"),
        ("flash, cudnn", "[flash, cudnn]"),
        ("[flash,cudnn,]", "[flash, cudnn]"),
        (("cudnn", "Flash", "cudnn"), "[cudnn, flash]"),
    ],
)
def test_names_are_read_as_people_type_them(written, meant):
    assert str(request.parse(written)) == meant


@pytest.mark.parametrize(
    ("written", "fragment"),
    [("flsh", "Did you mean 'flash'"), (["auto", "x"], "'x'"), ("", "empty"), (3, "got 3")],
)
def test_a_bad_name_lists_the_valid_ones(written, fragment):
    with pytest.raises(ValueError, match=f"{fragment}.*auto, flash, cudnn, reference, levanter"):
        request.parse(written)


@pytest.mark.parametrize(
    ("newest", "plugin", "major"),
    [((13, 0), None, 13), ((13, 0), "jax_cuda12_plugin", 12), ((12, 2), "jax_cuda13_plugin", 12)],
)
def test_the_cudnn_fix_keeps_jax_and_suits_the_driver(newest, plugin, major):
    found = packages.cuda_major(Driver(version="1", cuda=newest), plugin)
    fix = reasons(decide(machine("h100", cudnn_version=None, cuda_major=found), "cudnn"), "cudnn")
    assert_mentions(fix, f'"jax[cuda{major}]=={jax.__version__}"', f"nvidia-cudnn-cu{major} ")
