"""The figures in the docs, between `<!-- result: CASE [BENCHMARK] -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainmend import files
from trainmend.errors import SetupError
from trainmend.reporting import markdown, plot, summary
from trainmend.results import Recorded

PLOT = Path("docs/results.svg")

_MARKED = re.compile(r"(?<!`)(<!-- result: (\S+) ?(\S*) -->).*?(<!-- end -->|\Z)", re.DOTALL)


def outdated(root: Path, found: Sequence[Recorded]) -> dict[Path, str]:
    """Each file whose figures are not those of the results, with what it should hold."""
    by_case = {each.result.case: each for each in found}
    pages = [*root.glob("README.md"), *sorted(root.glob("docs/**/*.md"))]
    wanted = {page: _filled(page, root / "bench", by_case) for page in pages}
    wanted[root / PLOT] = plot.draw(found)
    return {
        path: text
        for path, text in wanted.items()
        if not path.exists() or files.read_text(path) != text
    }


def _filled(page: Path, bench: Path, by_case: Mapping[str, Recorded]) -> str:
    def fill(match: re.Match[str]) -> str:
        opening, case, benchmark, closing = match.groups()
        if not closing or "<!-- result:" in match[0].removeprefix(opening):
            raise SetupError(f"{page}: {opening} has no <!-- end -->")
        if not (bench / case / "case.toml").is_file():
            raise SetupError(f"{page}: {opening} names no case")
        if case not in by_case and not benchmark:
            return f"{opening}\n\nNo GPU result is recorded.\n\n{closing}"
        if case not in by_case:
            return f"{opening}not measured{closing}"
        if not benchmark:
            return f"{opening}\n\n{markdown.of_case(by_case[case])}\n{closing}"
        for row in by_case[case].result.benchmarks:
            if row.name == benchmark:
                return f"{opening}{summary.headline(row)}{', stale' * by_case[case].stale}{closing}"
        raise SetupError(f"{page}: the result of {case} has no benchmark {benchmark!r}")

    return _MARKED.sub(fill, files.read_text(page))
