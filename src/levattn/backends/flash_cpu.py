"""What stands between a call and the compiled CPU kernel, which has every feature and size."""

from levattn.backends import checks
from levattn.backends.install import rebuild
from levattn.environment import Environment
from levattn.native import LoadFailure
from levattn.objection import Objection
from levattn.problem import Problem


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    # Whoever has a GPU and asks for flash does not mean to train on the CPU.
    found = [] if environment.idle_gpu is None else [environment.idle_gpu]
    if isinstance(build := environment.build, LoadFailure):
        state = "is not installed" if build.absent else f"does not load ({build.error})"
        fix = rebuild(environment)
        found.append(Objection(f"the compiled module levattn._native {state}", fix))
    if problem.dtype == "float64":
        found.append(
            Objection(
                "needs float32, bfloat16 or float16, got float64",
                f"cast q to float32, or {checks.USE_AUTO}",
            )
        )
    return found
