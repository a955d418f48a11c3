"""The batch type: flat values plus lengths."""

from distseq.ragged.core import Ragged
from distseq.ragged.layout import Layout

__all__ = ["Layout", "Ragged"]
