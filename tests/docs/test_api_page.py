"""docs/api.md lists exactly the public names."""

import re
from collections import defaultdict

import manual
import pytest

PACKAGES = ["", "algorithms", "communication", "communication.symmetric", "compression", "costs"]
PACKAGES += ["cluster", "exercises", "experiments", "parallel", "results", "simulation", "training"]


def public_names(comm, packages):
    """Runs on a rank, since the notebook's side loads no MPI."""
    from importlib import import_module

    modules = [import_module(f"collab.{package}".rstrip(".")) for package in packages]
    assert [name for m in modules for name in m.__all__ if not hasattr(m, name)] == []
    return {m.__name__: set(m.__all__) for m in modules}


@pytest.mark.slow
def test_the_page_lists_every_public_name_and_no_other(on_ranks):
    page, listed = (manual.ROOT / "docs/api.md").read_text(), defaultdict(set)
    for package, names in re.findall(r"^\| `(collab[\w.]*)` \|([^|]*)\|", page, re.M):
        listed[package] |= set(re.findall(r"`(\w+)`", names))
    (public,) = on_ranks(1, public_names, PACKAGES)
    top = public.pop("collab")
    assert listed.pop("collab") == top
    assert listed == {package: names - top for package, names in public.items() if names - top}
