"""Moved to `opgraft.verification.compare.comparison`."""

from opgraft.verification.compare.comparison import FEW_DIFFERENCES as FEW_DIFFERENCES
from opgraft.verification.compare.comparison import MOST_NOISY_RUNS as MOST_NOISY_RUNS
from opgraft.verification.compare.comparison import NOISE_FACTOR as NOISE_FACTOR
from opgraft.verification.compare.comparison import NOISY_RUNS as NOISY_RUNS
