"""What the host does while some work runs."""

import torch

from tests.support.cudamock import library


def waits_in(work):
    """Only a wait for pending work counts, so each GPU is given some."""
    for number in range(torch.cuda.device_count()):
        torch.zeros(1, device=number)
    before = library.waits()
    work()
    return library.waits() - before
