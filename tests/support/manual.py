"""Readers of the code blocks in the README and the docs."""

import re
import shlex
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    """Return the text of each fenced block of `language` in `page`, a path from the repository root."""
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def read_commands(page, block_index=0):
    """Return the argument list of each `skymuse` command in one shell block of `page`."""
    lines = read_code_blocks(page, "sh")[block_index].replace("\\\n", "").splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return [tokens[tokens.index("skymuse") + 1 :] for tokens in commands if "skymuse" in tokens]
