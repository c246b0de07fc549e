"""Runs any module for a batch of tasks, each with its own weights, and sends its ops to the kernels."""

from dcn_kernels.tasks.norms import Norms
from dcn_kernels.tasks.runner import run
from dcn_kernels.tasks.weights import expand

__all__ = ["Norms", "expand", "run"]
