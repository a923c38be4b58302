"""The processes that run on the notebook's host, beside the notebook."""
