"""The sharpness-aware optimizer, the steering of its radius, and its average of the weights."""

from robustopt.sharpness.optimizer import SharpnessMetaOptimizer

__all__ = ["SharpnessMetaOptimizer"]
