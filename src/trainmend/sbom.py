"""The CycloneDX document that says what a patched wheel is made of."""

import json
from urllib.parse import quote

from packaging.utils import canonicalize_name

from trainmend.packages import Package
from trainmend.series import Patch

PATH = "sboms/trainmend.cdx.json"


def patch_path(patch: Patch) -> str:
    """Where the wheel's dist-info folder carries the patch itself."""
    return f"trainmend-patches/{patch.path.name}"


def describe(package: Package, original_sha256: str) -> bytes:
    """It has no timestamp or serial number, which would make two builds differ."""
    ancestor = _component(package, package.release.version)
    ancestor["hashes"] = [{"alg": "SHA-256", "content": original_sha256}]
    ancestor["externalReferences"] = [{"type": "vcs", "url": package.repo}]

    component = _component(package, package.local_version)
    component["pedigree"] = {
        "ancestors": [ancestor],
        "patches": [
            {
                "type": "unofficial",
                "diff": {"url": f"../{quote(patch_path(patch))}"},
                "resolves": [{"type": "defect", "id": patch.case, "name": patch.subject}],
            }
            for patch in package.patches
        ],
    }
    component["properties"] = [
        {"name": f"trainmend:patch:{patch.path.name}", "value": f"sha256:{patch.sha256}"}
        for patch in package.patches
    ]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "trainmend"}]},
            "component": component,
        },
    }
    return json.dumps(document, indent=2).encode() + b"\n"


def _component(package: Package, version: str) -> dict[str, object]:
    name = canonicalize_name(package.release.distribution)
    return {
        "type": "library",
        "name": name,
        "version": version,
        "purl": f"pkg:pypi/{name}@{quote(version)}",
        "licenses": [{"expression": package.licence}],
    }
