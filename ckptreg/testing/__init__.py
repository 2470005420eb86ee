"""For plugin authors: try a retention policy with no files, and check a plugin's conduct."""

from ckptreg.testing._conformance import check_plugin
from ckptreg.testing._simulation import Simulation, simulate

__all__ = ["Simulation", "check_plugin", "simulate"]
