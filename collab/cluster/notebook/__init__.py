"""What runs in the notebook or script. Begin at entry.py, cluster.py and requests.py."""
