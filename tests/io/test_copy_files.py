"""A copy of text, PLY or NumPy arrays differs from its source only in the fields that were set.

The tests of bytes compose the file twice, without and with the new values.
"""

import errno
import pickle
import zipfile

import numpy as np
import pytest
from support.files import assert_same_cloud, in_pieces

from layerzoo import io
from layerzoo.atomic import atomic_write, remove_leftovers
from layerzoo.io import lines
from layerzoo.io.ply import copying as ply_copying

SAMPLES = {"Label": np.arange(100, dtype="u1"), "score": np.float32(0.5)}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_LINES", 3)
    monkeypatch.setattr(ply_copying, "BLOCK_POINTS", 3)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def new_values(rng, count):
    labels = np.ma.array(rng.integers(100, size=count), mask=rng.random(count) < 0.3)
    return {"Label": labels, "score": rng.choice(np.float32([0.25, 0.1]), count)}


def copied(folder, name, content, values, rng):
    (folder / name).write_bytes(content)
    plan = io.plan_copy(folder / name, folder / "out" / name, {k: SAMPLES[k] for k in values})
    plan.write(in_pieces(values, rng))
    return plan


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".xyz", ".pts"])
@pytest.mark.parametrize("seed", range(12))
def test_text_stays_to_the_byte(tmp_path, suffix, seed):
    rng = np.random.default_rng([seed, *suffix.encode()])
    separator = pick(rng, ",", ";", "\t", " ", "|")
    decimal = "." if separator == "," else pick(rng, ".", ",")
    encoding = pick(rng, "utf-8", "cp1251", "utf-16-le", "utf-16-be", "utf-32-le")
    newline, pad = pick(rng, "\n", "\r\n", "\r"), pick(rng, "", " ")
    count, order = int(rng.integers(1, 12)), rng.permutation(6)
    values, ending = new_values(rng, count), pick(rng, "", separator)

    def line(cells, added):
        return separator.join([*(pad + cells[i] for i in order), *added]) + ending

    titles, mark = ["X", "y", '"Z"', "id", "note", "LABEL"], pick(rng, "", "//")
    header = mark + line(titles, []), mark + line(titles, ["score"])
    pairs = [(text, text) for text in pick(rng, [], ["Мост, north side"], [str(count)])] + [header]
    for label, score in zip(*values.values(), strict=True):
        cells = [pick(rng, "1.50", "-0.0", "+2.5E+01").replace(".", decimal) for _ in "xyz"]
        cells.append(pick(rng, "00042", "1700000000123456789123", "12A"))
        cells.append(pick(rng, "дуб", f'"a{separator} ""b"""', f'"two{newline}lines"', '""', "NA"))
        quote, old = pick(rng, "", '"'), pick(rng, "07", "NA")
        new = old if label is np.ma.masked else label
        added = [str(score).replace(".", decimal)]
        pairs.append(
            (line([*cells, quote + old + quote], []), line([*cells, f"{quote}{new}{quote}"], added))
        )
        pairs += pick(rng, [], [], [("", "")], [("# 1 2 3", "# 1 2 3")], [header])
    start, end = "\ufeff" * encoding.startswith("utf-"), pick(rng, "", newline)
    before, after = (
        (start + newline.join(t) + end).encode(encoding) for t in zip(*pairs, strict=True)
    )

    plan = copied(tmp_path, f"a{suffix}", before, values, rng)
    assert (plan.target.read_bytes(), plan.notes) == (after, ())
    np.testing.assert_allclose(io.read(plan.target).fields["score"], values["score"])


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.xyz", "\ufeff 1.50  2 3 # a\r\n", "\ufeff# x y z Label\r\n 1.50  2 3 6 # a\r\n"),
        ("a.csv", "Bridge\n1.50,2,3", "Bridge\nx,y,z,Label\n1.50,2,3,6"),
        ("a.pts", "1\n1 2 3 09\n", "1\n# x y z intensity Label\n1 2 3 09 6\n"),
        ("a.txt", "//X Y Z Tree age\n1\t2 3\t4", "//X Y Z Tree age Label\n1\t2 3\t4 6"),
        ("a.csv", "x,y,z,label\nm,m,m,\n1,2,3,", "x,y,z,label\nm,m,m,\n1,2,3,6"),
        ("a.csv", 'x,y,z,note\n1,2,3,"oak', 'x,y,z,note,Label\n1,2,3,"oak",6'),
    ],
)
def test_particular_text(tmp_path, name, before, after):
    plan = copied(
        tmp_path, name, before.encode(), {"Label": np.array([6])}, np.random.default_rng(0)
    )
    assert plan.target.read_bytes() == after.encode()
    assert io.read(plan.target).fields["label"].tolist() == [6]
    assert bool(plan.notes) == ("x" not in before.lower())


@pytest.mark.parametrize("seed", range(24))
def test_ply_stays_to_the_byte(tmp_path, seed):
    rng = np.random.default_rng(seed)
    order, count = ("", "<", ">")[seed % 3], int(rng.integers(12))
    form = {"": "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    newline, element = pick(rng, "\n", "\r\n"), pick(rng, "vertex", "testing")
    encoding = "cp1252" if order else pick(rng, "cp1252", "utf-16-le")
    types = {"x": "float32", "y": "float64", "z": "int16", "label": "uint8", "time": "int64"}
    types = {str(name): types[name] for name in rng.permutation(list(types))}
    spelt = [{name: pick(rng, "007", "+1", "2.0") for name in types} for _ in range(count)]
    stored = {name: np.frombuffer(rng.bytes(8 * count), t, count) for name, t in types.items()}
    values = new_values(rng, count)

    def content(is_after):
        head = ["ply", f"format {form} 1.0", "comment  café", "element camera 1", "property char a"]
        head += [f"element {element} {count}", *(f"property  {t} {n}" for n, t in types.items())]
        head += ["property float score"] * is_after
        head += ["obj_info b", "element edge 1", "property list uchar uchar c", "end_header", ""]
        head = newline.join(head).encode(encoding)
        labels = values["Label"] if is_after else np.ma.masked_all(count, int)
        if order:
            columns = stored | {
                "label": np.where(labels.mask, stored["label"], labels).astype("u1")
            }
            columns |= {"score": values["score"]} if is_after else {}
            dtype = np.dtype([(n, v.dtype) for n, v in columns.items()]).newbyteorder(order)
            return (
                head + b"a" + np.rec.fromarrays(list(columns.values()), dtype).tobytes() + b"\1c\n"
            )
        rows = ["01", ""]
        for row, label, score in zip(spelt, labels, values["score"], strict=True):
            row = row if label is np.ma.masked else row | {"label": str(label)}
            rows.append(" " + "  ".join(row.values()) + f" {score!s}" * is_after + " ")
        return head + newline.join([*rows, "1 9"]).encode(encoding)

    plan = copied(tmp_path, "a.ply", content(False), values, rng)
    assert (plan.target.read_bytes(), plan.notes) == (content(True), ())


@pytest.mark.parametrize("seed", range(6))
def test_npz_keeps_its_other_arrays_to_the_byte(tmp_path, seed):
    rng = np.random.default_rng(seed)
    points, old = rng.random((9, 3), "f4"), rng.integers(9, size=9).astype(">i2")
    arrays = pick(rng, {"pos": points}, dict(zip("XYZ", points.T, strict=True)))
    arrays |= {"label": old, "pose": np.asfortranarray(rng.random((4, 4))), "site": "Brücke"}
    (np.savez, np.savez_compressed)[seed % 2](tmp_path / "a.npz", **arrays)
    values = new_values(rng, 9)
    plan = copied(tmp_path, "a.npz", (tmp_path / "a.npz").read_bytes(), values, rng)

    arrays["label"] = np.where(values["Label"].mask, old, values["Label"]).astype(">i2")
    (np.savez, np.savez_compressed)[seed % 2](tmp_path / "b.npz", **arrays, score=values["score"])

    def members(path):
        with zipfile.ZipFile(path) as archive:
            return [(i.filename, i.compress_type, archive.read(i)) for i in archive.infolist()]

    assert members(plan.target) == members(tmp_path / "b.npz")


CLOUD = io.PointCloud(np.arange(21).reshape(7, 3) / 4, {"label": np.arange(7, dtype="u1")})


def saved(folder, name):
    path = folder / name
    rows = np.rec.fromarrays([*CLOUD.points.T, CLOUD.fields["label"]], names="x,y,z,label")
    if name.endswith(".npy"):
        np.save(path, rows)
    elif name.endswith(".pcd"):
        head = b"FIELDS x y z label\nSIZE 8 8 8 1\nTYPE F F F U\nPOINTS 7\nDATA binary\n"
        path.write_bytes(head + rows.tobytes())
    else:
        io.write(path, CLOUD)
    return path


@pytest.mark.parametrize("name", ["a.laz", "a.las", "a.ply", "a.csv", "a.npz", "a.npy", "a.pcd"])
def test_chunks_and_chosen_fields_are_those_of_the_whole(tmp_path, name):
    path = saved(tmp_path, name)
    chunks = list(io.read_chunks(path, fields=["LABEL", "absent"], size=3))
    assert [len(chunk) for chunk in chunks] == [3, 3, 1]
    fields = {"label": np.concatenate([chunk.fields.pop("label") for chunk in chunks])}
    assert not any(chunk.fields for chunk in chunks)
    assert_same_cloud(io.PointCloud(np.vstack([c.points for c in chunks]), fields), CLOUD, 1e-6)
    assert_same_cloud(io.read(path, fields=["Label"]), CLOUD, 1e-6)
    info = io.describe(path)
    assert info.count == (None if name == "a.csv" else 7)
    assert info.fields == {key: values.dtype for key, values in io.read(path).fields.items()}


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *((name, "b.ply") for name in ("a.ply", "a.pcd", "a.npy", "a.csv")),
        ("a.npz", "b.npz"),
        ("a.ply", "b.laz"),
        ("a.csv", "b.tsv"),
    ],
)
def test_any_source_takes_values_that_its_field_is_too_narrow_for(tmp_path, source, target):
    plan = io.plan_copy(saved(tmp_path, source), tmp_path / target, {"label": [-1, 300]})
    assert source == "a.csv" or "field 'label' becomes" in plan.notes[-1]
    pickle.loads(pickle.dumps(plan)).write(
        [{"label": np.ma.masked_equal([-1, 0, 300] + [0] * 4, 0)}]
    )
    expected = CLOUD.with_field("label", [-1, 1, 300, 3, 4, 5, 6])
    assert_same_cloud(io.read(plan.target, fields=["label"]), expected, 1e-6)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv", ".npz"])
def test_a_copy_that_fails_leaves_nothing(tmp_path, suffix):
    source = saved(tmp_path, f"a{suffix}")
    with pytest.raises(io.FileFormatError, match="which a copy never replaces"):
        io.plan_copy(source, tmp_path / "new" / ".." / source.name, {"label": 1})
    plan = io.plan_copy(source, tmp_path / f"b{suffix}", {"label": 1})
    for count, message in ((6, "the values end after 6"), (8, "more values than the file's 7")):
        with pytest.raises(io.FileFormatError, match=message):
            plan.write([{"label": np.ones(count, int)}])
    with pytest.raises(ValueError, match=r"^invalid literal"):
        plan.write({"label": [int(text)]} for text in "1x")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("suffix", [".laz", ".las", ".ply", ".csv", ".npz"])
def test_a_full_disk_is_an_os_error_wherever_it_strikes(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    cloud = io.PointCloud(np.random.default_rng(0).random((1500, 3)))
    source, target = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    io.write(source, cloud)
    plan, limits = io.plan_copy(source, target, {"a": 1}), resource.getrlimit(resource.RLIMIT_FSIZE)
    for share in (0.01, 0.5, 0.999):
        for write in (lambda: io.write(target, cloud), lambda: plan.write([{"a": [1] * 1500}])):
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (int(source.stat().st_size * share), limits[1])
            )
            try:
                with pytest.raises(OSError) as caught:
                    write()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert caught.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [source]


def test_only_abandoned_writes_of_the_named_files_are_removed(tmp_path):
    for name in ("a", "b"):
        with atomic_write(tmp_path / name) as stream:
            partial = tmp_path / stream.name
            remove_leftovers([tmp_path / name])
            assert partial.exists()
        partial.touch()
    remove_leftovers([tmp_path / "a"])
    assert sorted(tmp_path.iterdir()) == [partial, tmp_path / "a", tmp_path / "b"]
