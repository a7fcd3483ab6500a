"""Writes a wheel whose bytes depend on its contents alone."""

import stat
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from trainmend import files, records

_EPOCH = (1980, 1, 1, 0, 0, 0)
_UNIX = 3


def write(
    path: Path, dist_info: str, contents: Mapping[str, bytes], executable: Collection[str] = ()
) -> None:
    record_name = f"{dist_info}/RECORD"
    # Signatures of the old RECORD would not match the new one.
    dropped = {record_name, f"{record_name}.jws", f"{record_name}.p7s"}
    names = sorted(contents.keys() - dropped, key=lambda name: (name.startswith(dist_info), name))

    rows = {name: records.entry(contents[name]) for name in names} | {record_name: records.UNHASHED}

    with files.replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name in [*names, record_name]:
            entry = zipfile.ZipInfo(name, _EPOCH)
            entry.create_system = _UNIX
            entry.external_attr = (stat.S_IFREG | (0o755 if name in executable else 0o644)) << 16
            data = records.render(rows) if name == record_name else contents[name]
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=6)
