"""Find layout work in a recorded trace (`traces`, no torch import) or in a live run (`live`)."""
