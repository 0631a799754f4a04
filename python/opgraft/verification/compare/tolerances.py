"""Moved to `opgraft.verification.compare.comparison`."""

from opgraft.verification.compare.comparison import TOLERANCES as TOLERANCES
from opgraft.verification.compare.comparison import OutputTolerance as OutputTolerance
from opgraft.verification.compare.comparison import Tolerances as Tolerances
from opgraft.verification.compare.comparison import check_tolerance as check_tolerance
from opgraft.verification.compare.comparison import random_output_warnings as random_output_warnings
