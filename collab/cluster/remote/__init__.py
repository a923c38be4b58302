"""Engines on other nodes: a profile's settings, and the job that `ipcluster` starts from them."""
