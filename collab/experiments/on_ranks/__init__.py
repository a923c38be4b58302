"""The ranks' half of each sweep, in a file of the same name, and what those share.

The notebook imports these files too, in order to name their functions to `cluster.run`. So only
`trainer`, `optimizers` and `footprint` import torch at the top; the others wait until called.
"""
