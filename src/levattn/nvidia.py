"""The public name of the record of an NVIDIA driver."""

from levattn.machines.nvidia import Driver

__all__ = ["Driver"]
