"""One step, from a front end's request to the backends."""
