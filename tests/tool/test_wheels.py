import base64
import csv
import hashlib
import json
import zipfile

from toy import make_wheel, replace_in
from trainmend import files, wheelfile

WHEEL = "toy-1.0+trainmend.1-py3-none-any.whl"
INFO = "toy-1.0+trainmend.1.dist-info"


def test_a_wheel_has_its_version_record_licence_and_sbom(toy):
    toy.run("wheels", "--offline")
    with zipfile.ZipFile(toy.root / "dist" / WHEEL) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
        assert archive.getinfo("toy/run.sh").external_attr >> 16 & 0o777 == 0o755
    assert b"max(1, len(values))" in contents["toy/__init__.py"]
    assert b"\nVersion: 1.0+trainmend.1\n" in contents[f"{INFO}/METADATA"]
    assert contents[f"{INFO}/LICENSE"] == b"Toy licence\n"

    rows = list(csv.reader(contents[f"{INFO}/RECORD"].decode().splitlines()))
    assert [row[0] for row in rows] == list(contents)
    for name, digest, size in rows[:-1]:
        expected = base64.urlsafe_b64encode(hashlib.sha256(contents[name]).digest()).decode()
        assert (digest, int(size)) == (f"sha256={expected.rstrip('=')}", len(contents[name]))

    component = json.loads(contents[f"{INFO}/sboms/trainmend.cdx.json"])["metadata"]["component"]
    assert component["pedigree"]["ancestors"][0]["hashes"][0]["content"] == files.sha256(toy.wheel)
    assert component["properties"] == [
        {"name": "trainmend:patch:0001-empty.patch", "value": f"sha256:{files.sha256(toy.patch)}"}
    ]
    assert contents[f"{INFO}/trainmend-patches/0001-empty.patch"] == toy.patch.read_bytes()


def test_the_constraints_file_keeps_its_other_lines(toy):
    constraints = toy.root / "dist/constraints.txt"
    files.write_bytes(constraints, b"# mine\r\nToy==0.1\r\ntoy-tools<2")
    toy.run("wheels", "--offline")
    assert constraints.read_text() == "# mine\ntoy-tools<2\ntoy==1.0+trainmend.1\n"


def test_a_failing_series_writes_nothing(toy):
    replace_in(toy.patch, "sum(values)", "sum(items)")
    assert "does not apply" in toy.run("wheels", "--offline", status=2)
    assert not (toy.root / "dist").exists()


def test_a_release_without_a_licence_file_is_left_out_or_refused_by_name(installed):
    toy = installed.toy
    installed.add_second_package()
    wheel = make_wheel(toy.wheel.parent, "zoo")
    with zipfile.ZipFile(wheel) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if "LICENSE" not in name}
    wheelfile.write(wheel, "zoo-1.0.dist-info", kept)
    replace_in(toy.root / "patches/zoo/package.toml", files.sha256(toy.wheel), files.sha256(wheel))

    message = toy.run("wheels", "toy", "zoo", "--offline", status=2)
    assert "no licence file" in message
    assert "trainmend apply zoo" in message
    assert not (toy.root / "dist").exists()

    toy.run("wheels", "--offline")
    assert {path.name for path in toy.root.glob("dist/*")} == {WHEEL, "constraints.txt"}
    assert (toy.root / "dist/constraints.txt").read_text() == "toy==1.0+trainmend.1\n"


def test_a_wheelhouse_follows_the_targets_markers_and_leaves_out_what_it_has(toy):
    source = toy.wheel.parent
    needs = ["torch>=2", "newer; python_version >= '3.13'", "older; python_version < '3.13'", "had"]
    make_wheel(source, "helper", requires=[*needs, "outdated>=1", "optional; extra == 'more'"])
    for name in ("newer", "older", "had", "outdated", "optional"):
        make_wheel(source, name)
    replace_in(toy.manifest, "format = 1", 'format = 1\nrequires = ["helper"]')
    (toy.root / "have.txt").write_text("had==1.0\noutdated==0.9\ntoy==1.0\npackaging\npip\nrich\n")

    args = ["--out", "house", "--python-version", "3.13", "--have", "have.txt"]
    toy.run("wheelhouse", *args, env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": source.as_uri()})
    names = {wheel.name.partition("-")[0] for wheel in toy.root.glob("house/*")}
    assert names == {"trainmend", "toy", "helper", "newer", "outdated"}
