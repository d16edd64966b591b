"""The backends. Each is a module with the members of `Backend` or `PagedBackend`."""

from levattn.backends import cudnn, flash, reference
from levattn.backends.contract import Backend, PagedBackend
from levattn.backends.flash import paged as paged_flash
from levattn.backends.reference import paged as paged_reference
from levattn.request import AttentionBackend

BACKENDS: dict[AttentionBackend, Backend] = {
    AttentionBackend.FLASH: flash,
    AttentionBackend.CUDNN: cudnn,
    AttentionBackend.REFERENCE: reference,
}

PAGED_BACKENDS: dict[AttentionBackend, PagedBackend] = {
    AttentionBackend.FLASH: paged_flash,
    AttentionBackend.REFERENCE: paged_reference,
}
