"""Run, and train through, the layers that workers serve. Unlike the rest, this imports torch."""

from inferq.layers.ends import Ends
from inferq.layers.remote import RemoteLayers
from inferq.layers.session import Session

__all__ = ["Ends", "RemoteLayers", "Session"]
