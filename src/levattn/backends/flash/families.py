"""The families of compiled kernels. Each has the FFI targets levattn_NAME_STEP."""

from dataclasses import dataclass

from levattn.backends.contract import Tier
from levattn.machines.environment import Environment
from levattn.machines.native import Build
from levattn.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    tier: Tier = Tier.NATIVE
    on_gpu: bool = True
    """Then it takes spans for the keys too, a summary of a dense mask, and a 16-bit bias."""
    architecture: str | None = None
    """The build target that it needs, which runs on one `capability` alone."""
    capability: tuple[int, int] | None = None
    dtypes: tuple[str, ...] = ("bfloat16", "float16")
    """Of the kernels' inputs. float32 reaches the others scaled into float16."""
    largest_size: int | None = 256
    paired_size: int | None = None
    """A larger one for the training kernels, which then take two blocks for each tile."""
    sums_bias_up_to: int = 0
    """The head size up to which backward can give a bias's gradient as it goes."""
    size_step: int = 8
    """Head sizes are padded to this, as a GPU copies rows 16 bytes at a time."""
    fold: int = 64
    """How many sums the kernel leaves along an axis that a bias shares."""

    def narrows(self, problem: Problem) -> bool:
        return problem.dtype == "float32" and "float32" not in self.dtypes

    def runs_on(self, machine: Environment) -> bool:
        built = machine.build.architectures if isinstance(machine.build, Build) else ()
        return self.architecture is None or (
            self.architecture in built and machine.compute_capability == self.capability
        )


HOPPER = Family(
    name="hopper", architecture="90a", capability=(9, 0), paired_size=512, sums_bias_up_to=128
)
AMPERE = Family(name="ampere", tier=Tier.PORTABLE)
CPU = Family(
    name="cpu",
    on_gpu=False,
    dtypes=("bfloat16", "float16", "float32"),
    largest_size=None,
    size_step=1,
    fold=1,
)

GPU = (HOPPER, AMPERE)
ALL = (*GPU, CPU)


def is_offered(family: Family, machine: Environment) -> bool:
    """LEVATTN_GPU_KERNEL leaves only the family that it names, if that runs here."""
    if machine.platform == "cpu":
        return family is CPU
    usable = [each for each in GPU if each.runs_on(machine)]
    return family in ([each for each in usable if each.name == machine.gpu_kernel] or usable)
