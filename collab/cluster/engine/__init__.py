"""What runs in an engine: the Python process of one rank, which executes the notebook's cells."""
