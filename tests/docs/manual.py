"""The code blocks of the README and of docs/.

A page's Python blocks run in order as notebook cells, with `collab` imported and `cluster`
started. A comment on the line before a block, `<!-- example: HOW -->`, changes that:

    raises NAME      the cell must fail with that error, in the notebook or on the ranks
    mpiexec -n N     the block is a script for that launcher; likewise `torchrun -n N`
    needs WHAT       it needs a gpu, slurm, a profile or a download, so it is only compiled
    run              a shell block is executed; otherwise its `collab` commands are only parsed
"""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
HOWS = {
    "python": r"|raises \w+|(mpiexec|torchrun) -n \d+|needs (gpu|slurm|profile|download)",
    "sh": r"|run|needs (gpu|slurm|profile|download)",
}
_ALIASES = {"py": "python", "python3": "python", "ipython": "python", "bash": "sh", "shell": "sh"}


@dataclass(frozen=True)
class Example:
    place: str
    language: str
    code: str
    how: str = ""

    @property
    def is_script(self):
        return self.how.startswith(("mpiexec", "torchrun"))

    @property
    def runs_in_notebook(self):
        plain = self.language == "python" and not self.how
        return plain or self.how == "run" or self.how.startswith("raises")


def parse(text, name):
    found, how = [], None
    for token in MarkdownIt().parse(text):
        place = f"{name}:{token.map[0] + 1}" if token.map else name
        if token.type == "fence":
            language = token.info.strip().lower()
            language = _ALIASES.get(language, language)
            if not re.fullmatch(HOWS.get(language, ""), how or ""):
                raise ValueError(f"{place}: {how!r} is no way to run a {language} block")
            found.append(Example(place, language, token.content, how or ""))
        elif how is not None:
            raise ValueError(f"{place}: the comment {how!r} has no code block after it")
        comment = re.search(r"<!--\s*example:\s*(.*?)\s*-->", token.content)
        how = comment[1] if comment and token.type == "html_block" else None
    return found


def examples(page):
    return parse((ROOT / page).read_text("utf-8"), page)
