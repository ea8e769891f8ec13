"""Follow the Python code of a traced call: what it reads, and what it changes."""
