"""The backends. Each is a module with the members of `Backend`."""

from levattn.backends import cudnn, flash, reference
from levattn.backends.contract import Backend
from levattn.request import AttentionBackend

BACKENDS: dict[AttentionBackend, Backend] = {
    AttentionBackend.FLASH: flash,
    AttentionBackend.CUDNN: cudnn,
    AttentionBackend.REFERENCE: reference,
}
