"""What is here: the record of a machine, its detection, and machines that are only described."""

from levattn.machines.described import MACHINES, gpu

__all__ = ["MACHINES", "gpu"]
