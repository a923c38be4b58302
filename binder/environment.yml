# For Binder and repo2docker; postBuild adds collab and the rest of what it needs.
name: collab
channels:
  - conda-forge
dependencies:
  - python=3.11
  - mpich>=4.3
  - mpi4py>=4.1
  - pip
