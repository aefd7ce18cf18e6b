"""The time of a step, beside its peers."""
