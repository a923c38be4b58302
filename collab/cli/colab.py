"""Telling a lesson's first cell where Colab can install collab from."""

import json
import os
import re
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import urlsplit

import collab

_ROOT = Path(collab.__file__).resolve().parent.parent
_BLANK = rb"url = \"\"  # `collab lab` and the book fill this in"  # as it stands in the JSON


def with_url(lesson: bytes, url: str | None) -> bytes:
    """The notebook file with that URL in its cell for Colab. Without one, the cell asks."""
    if not url:
        return lesson
    in_json = json.dumps(f"url = {json.dumps(url)}")[1:-1]
    return lesson.replace(_BLANK, in_json.encode())


def install_url(root: Path = _ROOT) -> str | None:
    """COLLAB_INSTALL_URL; else the origin of this clone; else where pip got this collab."""
    if chosen := os.environ.get("COLLAB_INSTALL_URL", "").strip():
        if not re.fullmatch(r"(git\+\w+|https?|file)://[^\s\"'`$\\{}]+", chosen):
            raise ValueError(
                f"COLLAB_INSTALL_URL is {chosen!r}; give git+ and a repository's URL, such as "
                "git+https://example.org/collab.git, or the URL of a wheel"
            )
        return chosen
    return _origin_of_clone(root) if (root / ".git").exists() else _origin_of_install()


def _origin_of_clone(root: Path) -> str | None:
    command = ["git", "-C", str(root), "config", "remote.origin.url"]
    with suppress(OSError):
        remote = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        # git's short form of ssh://user@host/path
        if url := _public(re.sub(r"^([^/:]+):(?!//)/?", r"ssh://\1/", remote)):
            return f"git+{url}"
    return None


def _origin_of_install() -> str | None:
    with suppress(PackageNotFoundError):
        origin = json.loads(distribution("collective-lab").read_text("direct_url.json") or "{}")
        url, vcs = _public(origin.get("url", "")), origin.get("vcs_info")
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if url and vcs else url
    return None


def _public(url: str) -> str | None:
    """The web address, with no password or token, since lessons are passed round."""
    parts = urlsplit(url)
    if parts.scheme == "ssh":  # Colab has no key, and a forge serves the same path by https
        return f"https://{parts.hostname}{parts.path}"
    if parts.scheme in ("http", "https"):
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return None
