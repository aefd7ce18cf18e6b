"""One parameter: its memory and format, its entry of state, and its master weights."""
