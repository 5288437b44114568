"""A frozen backbone with closed-form heads: one Gaussian per class, with a shared covariance.

The heads depend only on sums of features, so no image is stored and no class is forgotten. Feature
vectors are stored too. Subtracting them from the sums gives held-out logits, or forgets a photo.
"""

from everlearn.methods.frozen.method import Frozen

__all__ = ["Frozen"]
