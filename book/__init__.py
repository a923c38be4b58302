"""Runs the lessons, and makes a static site of them and the manual: `python -m book --help`."""
