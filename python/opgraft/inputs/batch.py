"""Moved to `opgraft.inputs.results`."""

from opgraft.inputs.results import result_paths as result_paths
from opgraft.inputs.results import run_samples as run_samples
