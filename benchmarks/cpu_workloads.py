"""The attention layers that speed on a CPU is judged on. Both are causal."""

from workloads import Workload

CPU_WORKLOADS = {
    "cpu-2k": Workload(1, 2048, 8, 2, 128, dtype="float32"),
    "cpu-2k-packed": Workload(2, 2048, 8, 8, 64, 300, dtype="float32"),
}
