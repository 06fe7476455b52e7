"""Paths that select a FITS extension, as in FILE[NAME], or a Stokes parameter, and glob patterns."""

import re
from collections.abc import Sequence
from glob import glob
from pathlib import Path

PATCH_PATTERN = "patch-[0-9]*.fits"
STOKES_PLACEHOLDER = "{stokes}"
_PATH_WITH_EXTENSION = re.compile(r"(.+)\[([\w {}-]+)\]")


def split_extension(path: Path) -> tuple[Path, str]:
    """Return the file and the extension that `path` names as FILE[NAME], with "" for no extension."""
    match = None if path.exists() else _PATH_WITH_EXTENSION.fullmatch(path.name)
    return (path.with_name(match[1]), match[2]) if match else (path, "")


def join_extension(path: Path, extension: str) -> Path:
    """Return FILE[NAME], or `path` itself if `extension` is empty."""
    return path.with_name(f"{path.name}[{extension}]") if extension else path


def substitute_stokes(path: Path, letter: str) -> Path:
    """Return `path` with the Stokes parameter `letter` for its placeholder, as an existing file spells it.

    The spelling may have either case, and may be I for T. A placeholder in the extension only is `letter`.
    """
    candidates = [Path(str(path).replace(STOKES_PLACEHOLDER, each)) for each in _list_spellings(letter)]
    return next((each for each in candidates if split_extension(each)[0].exists()), candidates[0])


def expand_patterns(patterns: Sequence[Path]) -> list[Path]:
    """Return the sorted files that match each glob pattern, each with its pattern's extension.

    A Stokes placeholder is kept, so each path that is returned names the files of one map.
    """
    paths = []
    for pattern in patterns:
        path, extension = split_extension(pattern)
        matches = [str(path)] if path.exists() else _match_pattern(str(path))
        if not matches:
            raise FileNotFoundError(f"no such file: {pattern}")
        paths += [join_extension(Path(match), extension) for match in matches]
    return paths


def _list_spellings(letter: str) -> str:
    return "TIti" if letter == "T" else letter + letter.lower()


def _match_pattern(pattern: str) -> list[str]:
    """Return the sorted matches of a glob pattern, with its Stokes placeholders restored."""
    parts = pattern.split(STOKES_PLACEHOLDER)
    if len(parts) == 1:
        return sorted(glob(pattern))
    # Only ".*" and "." are needed to locate the letter, since `glob` has done the matching.
    groups = (re.sub(r"\\\[.+?\\\]|\\\?", ".", re.escape(part)).replace(r"\*", ".*") for part in parts)
    expression = re.compile("[TIQUtiqu]".join(f"({group})" for group in groups))
    matches = map(expression.fullmatch, glob("[TIQUtiqu]".join(parts)))
    return sorted({STOKES_PLACEHOLDER.join(match.groups()) for match in matches if match})
