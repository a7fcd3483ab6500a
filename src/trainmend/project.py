"""Finds the patches and cases, in a checkout or inside the installed package."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trainmend import cases, packages
from trainmend.cases import Case
from trainmend.errors import SetupError, did_you_mean
from trainmend.packages import Package
from trainmend.settings import Settings

_HERE = Path(__file__).resolve().parent
BUNDLED = _HERE / "_project"


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls) -> Self:
        default = BUNDLED if BUNDLED.is_dir() else _HERE.parents[1]
        root = Path(os.environ.get("TRAINMEND_ROOT") or default).resolve()
        if not ((root / "patches").is_dir() and (root / "bench").is_dir()):
            raise SetupError(f"{root} has no patches/ and bench/; set TRAINMEND_ROOT to a checkout")
        return cls(root)

    @property
    def results(self) -> Path:
        return self.root / "bench" / "results"

    @property
    def scripts(self) -> Path:
        return (_HERE.parent if self.root == BUNDLED else self.root) / "fixed_scripts"

    def require_checkout(self, action: str) -> None:
        if self.root == BUNDLED:
            raise SetupError(
                f"{action} needs a checkout, and this trainmend is an installed copy. In a clone, "
                'run `pip install --editable .` or `export TRAINMEND_ROOT="$PWD"`.'
            )

    def package(self, name: str) -> Package:
        return self.packages([name])[0]

    def packages(self, names: Sequence[str] = ()) -> list[Package]:
        return [packages.load(folder) for folder in self._select("patches", "package", names)]

    def cases(self, names: Sequence[str] = ()) -> list[Case]:
        folders = self._select("bench", "case", names)
        return [cases.load(folder, self.package, self.scripts) for folder in folders]

    def _select(self, parent: str, kind: str, names: Sequence[str]) -> list[Path]:
        """The folders of the given names, or all of them."""
        manifests = sorted((self.root / parent).glob(f"*/{kind}.toml"))
        known = {path.parent.name: path.parent for path in manifests}
        if not known:
            raise SetupError(f"no {kind}.toml in any folder of {self.root / parent}")
        wanted = dict.fromkeys(name.lower().replace("_", "-") for name in names)
        for name in wanted:
            if name not in known:
                hint = self._other_kind(kind, name) or did_you_mean(name, known)
                raise SetupError(f"unknown {kind} {name!r}{hint}; choose from {', '.join(known)}")
        return [known[name] for name in wanted or known]

    def _other_kind(self, kind: str, name: str) -> str:
        """`explain` and `doctor` name cases while `apply` takes packages, so the two get mixed."""
        if kind == "package" and (self.root / "bench" / name / "case.toml").is_file():
            # Not through `cases`: a manifest that names this very package would recurse.
            patches = Settings.load(self.root / "bench" / name / "case.toml").strings("patches")
            fixes = " or ".join(dict.fromkeys(patch.partition("/")[0] for patch in patches))
            return f" (it is a case, {f'patched in {fixes}' if fixes else 'with no patch'})"
        if kind == "case" and (self.root / "patches" / name / "package.toml").is_file():
            proofs = " and ".join(dict.fromkeys(patch.case for patch in self.package(name).patches))
            return f" (it is a package, proved by {proofs})"
        return ""
