"""Kernels, solvers, model selection, calibration and metrics."""
