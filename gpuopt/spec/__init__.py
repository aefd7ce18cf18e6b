"""Definitions that every layer shares: formulas, number formats and the kernels' tables."""
