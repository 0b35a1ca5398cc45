"""Makes the optimizer's own methods reachable after ``Accelerator.prepare``."""

import sys
from operator import attrgetter

_NAMES = "replay", "track", "observe", "averaged", "repeating", "radius", "probability"


def forward_names() -> None:
    """Add them to accelerate's wrapper, which unlike Lightning's forwards only torch's names."""
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    for name in _NAMES if wrapper else ():
        if not hasattr(wrapper, name):
            setattr(wrapper, name, property(attrgetter(f"optimizer.{name}")))
