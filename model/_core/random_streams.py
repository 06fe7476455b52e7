"""Constants that separate the library's random streams from each other and from those of users.

A constant is folded into a JAX key, or appended to a NumPy seed. The values lie far above the indices
that users fold into a key. Changing one changes the draws of every seed, and invalidates checkpoints.
"""

from enum import IntEnum


class RandomStream(IntEnum):
    """The constant of each stream. Two names have one value only if they apply to different parent seeds."""

    # Folded into the JAX key that the user passes.
    MUSE = 2**31 - 1
    QUADRATIC_ESTIMATOR = 2**31 - 2
    # Folded into a key that descends from the stream `MUSE`.
    SAMPLER_CHECK = 2**31 - 1
    OTHER_BAND = 2**31 - 3
    MOCK_NOISE = 2**31 - 4
    # Appended to a NumPy seed.
    NOISE_FILL = 2**31 - 1
    ILC_NOISE = 2**31 - 2
    EXTERNAL_SKY = 2**31 - 3
    ILC_POLARISED_NOISE = 2**31 - 4
    # The index of a mask group is added, and the sum is folded into the key of a study.
    STUDY_GROUP = 2**30
