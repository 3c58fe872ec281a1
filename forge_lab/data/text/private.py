"""What must stay out of shards: the files that Git ignores, files of credentials, and private keys."""

from __future__ import annotations

import base64
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_CREDENTIALS = re.compile(
    r".*\.env(\.(local|dev\w*|prod\w*|stag\w*|test|bak|backup|old|txt))*|env\.(local|development|production)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|credentials|(credentials|secrets?|client_secret.*)\.(json|ya?ml|toml|ini)",
    re.IGNORECASE,
)
_PEM_KINDS = ("", "RSA ", "DSA ", "EC ", "OPENSSH ", "ENCRYPTED ")
_PEM_IN_BASE64 = (
    base64.b64encode(f"-----BEGIN {kind}PRIVATE KEY".encode())[:28].decode() for kind in _PEM_KINDS
)
# Separate patterns that each begin with fixed text, which `re` finds much faster than alternatives.
_PRIVATE_KEYS = [
    # PEM, OpenSSH, SSH2 and PGP. Code that only mentions the first line has no key after it. In a string, line ends
    # are escaped, and each line may have its own quotes.
    re.compile(
        r"""BEGIN [A-Z\d ]{0,30}PRIVATE KEY( BLOCK)? ?-{4,5}"""
        r"""( *(\r?\n|\\+[rn])(\s|\\+[rn])*(["'][\s+,]*["'])?[A-Za-z\d+/]|.{0,200}?[A-Za-z\d+/]{40})""",
        re.DOTALL,
    ),
    re.compile(r"PuTTY-User-Key-File-\d: [\w@.-]+(\s|\\+[rn])+\w"),
    re.compile(r"AGE-SECRET-KEY-1[A-Z\d]{50}"),
    re.compile("|".join(_PEM_IN_BASE64)),  # as Kubernetes stores keys
]


def holds_private_key(text: str) -> bool:
    return any(pattern.search(text) for pattern in _PRIVATE_KEYS)


def is_credentials(path: Path) -> bool:
    """Return whether the name is that of a file of passwords or keys, such as prod.env."""
    return bool(_CREDENTIALS.fullmatch(path.name))


@dataclass(frozen=True)
class GitIgnore:
    """The ignore rules that apply in one folder: each file's patterns with their folder, innermost first."""

    specs: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    @classmethod
    def above(cls, folder: Path) -> GitIgnore:
        """Return the rules that a repository gives its subfolder. If they list that folder, the user overrode them."""
        chain, rules = [folder, *folder.parents], cls()
        top = next((number for number, path in enumerate(chain) if (path / ".git").exists()), 0)
        for number in range(top, 0, -1):
            rules = rules.inside(chain[number])
            if rules.lists(chain[number - 1]):
                return cls()
        return rules

    def inside(self, folder: Path) -> GitIgnore:
        """Return these rules with those of `folder` added."""
        files = (folder / ".gitignore", folder / ".git" / "info" / "exclude")
        return GitIgnore((*((folder, _read_spec(file)) for file in files if file.is_file()), *self.specs))

    def lists(self, path: Path) -> bool:
        """Return whether Git ignores a file or folder, given that it does not ignore the folder that holds it."""
        for folder, spec in self.specs:
            verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * path.is_dir()).include
            if verdict is not None:
                return verdict
        return False


def _read_spec(file: Path) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # the benchmarks run on GPU machines that have little but torch

    content = file.read_bytes()
    patterns: list[Any] = []
    for line in content.decode(json.detect_encoding(content), "replace").splitlines():
        with suppress(ValueError, re.error):  # Git skips an invalid pattern too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)
