"""Marking a folder of submissions, each on ranks of its own."""
