import io as streams
import multiprocessing

import laspy
import numpy as np
import plyfile
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.files import assert_same_cloud, read_bytes

from layerzoo import io
from layerzoo.io.las import reading

DTYPES = ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"]


@st.composite
def clouds(draw, coordinates, with_faces=False):
    count = draw(st.integers(0, 7))
    fields = {}
    for name in draw(st.lists(st.sampled_from(["label", "weight", "a_b", "id"]), unique=True)):
        dtype = draw(st.sampled_from(DTYPES))
        elements = st.integers(-(2**53), 2**53) if dtype == "i8" else None
        fields[name] = draw(arrays(dtype, count, elements=elements))
    faces = None
    if with_faces and count and draw(st.booleans()):
        shape = draw(st.integers(1, 4)), 3
        faces = draw(arrays("i8", shape, elements=st.integers(0, count - 1)))
    return io.PointCloud(draw(arrays("f8", (count, 3), elements=coordinates)), fields, faces)


@pytest.mark.parametrize("suffix", [".ply", ".npz", ".PLY"])
@given(cloud=clouds(st.floats(), with_faces=True))
def test_binary_formats_read_back_exactly(tmp_path, suffix, cloud):
    io.write(tmp_path / f"a{suffix}", cloud)
    assert_same_cloud(io.read(tmp_path / f"a{suffix}"), cloud)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".xyz", ".pts"])
@given(cloud=clouds(st.floats()))
def test_text_reads_back_exactly(tmp_path, suffix, cloud):
    io.write(tmp_path / f"a{suffix}", cloud)
    back = io.read(tmp_path / f"a{suffix}")
    back.fields = {k: v.astype(cloud.fields[k].dtype) for k, v in back.fields.items()}
    assert_same_cloud(back, cloud)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@given(cloud=clouds(st.floats(6_277_000, 6_278_000)))
def test_las_reads_back_to_a_micrometre(tmp_path, suffix, cloud):
    io.write(tmp_path / f"a{suffix}", cloud)
    back = io.read(tmp_path / f"a{suffix}")
    back.fields = {name: back.fields[name] for name in cloud.fields}
    assert_same_cloud(back, cloud, atol=1e-6)


def survey(path, version="1.4", point_format=7, count=50):
    """A LAS file with random bytes in every record, a CRS, and extra dimensions."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = [0.01, 0.01, 0.001], [770_000, 6_277_000, 0]
    header.system_identifier, header.file_source_id = "a scanner", 17
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["Lambert-93"]\0'))
    scaled = laspy.ExtraBytesParams("Height", "i2", scales=[0.01], offsets=[5.0])
    header.add_extra_dims([scaled, laspy.ExtraBytesParams("normal", "3i1")])
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    data.points.array.view("u1")[:] = np.random.default_rng(0).integers(
        256, size=data.points.array.nbytes
    )
    if version == "1.4":
        data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 1, "notes", b"sunny")])
    data.write(path)
    return laspy.read(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 8)])
def test_relabelled_las_keeps_everything_else(tmp_path, monkeypatch, suffix, version, point_format):
    monkeypatch.setattr(reading, "BLOCK_POINTS", 16)
    before = survey(tmp_path / f"in{suffix}", version, point_format)
    cloud = io.read(tmp_path / f"in{suffix}")
    np.testing.assert_array_equal(cloud.points, before.xyz)
    labels, confidence = np.arange(50) % 7, np.linspace(0, 1, 50, dtype="f4")
    labelled = cloud.with_field("Classification", labels).with_field("confidence", confidence)
    io.write(tmp_path / f"out{suffix}", labelled)

    after = laspy.read(tmp_path / f"out{suffix}")
    before.classification = labels
    for name in before.points.array.dtype.names:
        assert after.points.array[name].tobytes() == before.points.array[name].tobytes(), name
    np.testing.assert_array_equal(after["confidence"], confidence)
    for name in ("version", "scales", "offsets", "system_identifier", "file_source_id"):
        np.testing.assert_array_equal(getattr(after.header, name), getattr(before.header, name))
    assert after.point_format.id == point_format
    assert after.header.are_points_compressed == (suffix == ".laz")
    assert after.vlrs.get("WktCoordinateSystemVlr")[0].string == 'PROJCS["Lambert-93"]'
    assert [r.record_data for r in after.evlrs or []] == [b"sunny"] * (version == "1.4")
    assert "confidence" not in cloud.source.point_format.dimension_names


def test_a_forked_worker_can_read_and_write_laz(tmp_path):
    io.write(tmp_path / "a.laz", io.PointCloud(np.eye(3)))
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: io.write(tmp_path / "b.laz", io.read(tmp_path / "a.laz")), daemon=True
    )
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    assert_same_cloud(io.read(tmp_path / "b.laz"), io.read(tmp_path / "a.laz"))


def test_check_field_knows_what_a_format_holds(tmp_path):
    survey(tmp_path / "old.las", "1.2", 3)
    survey(tmp_path / "new.las")
    old, new = io.read(tmp_path / "old.las"), io.read(tmp_path / "new.las")
    io.check_field("out.las", old, "classification", [0, 31])
    io.check_field("out.laz", new, "classification", [64, 255])
    io.check_field("out.las", old, "label", [-1, 70_000])
    io.check_field("out.ply", old, "classification", [1000])
    for cloud, code in ((old, 32), (new, 256), (new, -1), (new, 1.5)):
        with pytest.raises(io.FileFormatError, match=f"out.las: .* can't hold {code}"):
            io.check_field("out.las", cloud, "classification", [2, code])
    with pytest.raises(io.FileFormatError, match="can't be written"):
        io.check_field("out.pcd", old, "label", [1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.las", "old.las"]


@pytest.mark.parametrize("polygons", [[[0, 1, 2, 3]] * 2, [[0, 1, 2, 3], [1, 2, 3]]])
@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": ">"}, {"byte_order": "<"}])
def test_relabelled_ply_keeps_everything_else(tmp_path, polygons, options):
    layout = [("x", "f4"), ("y", "f4"), ("z", "f4"), ("Label", "u1"), ("red", "u2")]
    vertex = np.array([(i, i / 2, -i, 0, 300 + i) for i in range(4)], layout)
    face = np.array(
        [(np.array(p), 9) for p in polygons], [("vertex_indices", "O"), ("material", "i1")]
    )
    edge = np.array([(0, 3)], [("vertex1", "i4"), ("vertex2", "i4")])
    parts = {"vertex": vertex, "face": face, "edge": edge}
    elements = [plyfile.PlyElement.describe(data, name) for name, data in parts.items()]
    stream = streams.BytesIO()
    plyfile.PlyData(elements, comments=["TextureFile a.png"], **options).write(stream)

    cloud = read_bytes(tmp_path, "in.ply", stream.getvalue())
    assert cloud.faces[:3].tolist() == [[0, 1, 2], [0, 2, 3], polygons[1][:3]]
    io.write(tmp_path / "out.ply", cloud.with_field("label", [4, 5, 6, 7]))

    after = plyfile.PlyData.read(tmp_path / "out.ply", mmap=False)
    vertex["Label"] = [4, 5, 6, 7]
    assert after["vertex"].data.dtype == vertex.dtype
    assert after["vertex"].data.tolist() == vertex.tolist()
    assert [p.tolist() for p in after["face"]["vertex_indices"]] == polygons
    assert after["face"]["material"].tolist() == [9, 9]
    assert after["edge"].data.tolist() == [(0, 3)]
    assert after.comments == ["TextureFile a.png"]

    cloud.faces = np.array([[3, 2, 1]])
    io.write(tmp_path / "out.ply", cloud)
    assert io.read(tmp_path / "out.ply").faces.tolist() == [[3, 2, 1]]


def test_a_code_too_large_for_a_ply_field_widens_it(tmp_path):
    cloud = io.PointCloud(np.eye(3), {"label": np.zeros(3, "u1")})
    io.write(tmp_path / "a.ply", cloud.with_field("label", [1, -1, 300]))
    assert io.read(tmp_path / "a.ply").fields["label"].tolist() == [1, -1, 300]


@pytest.mark.parametrize("suffix", [".ply", ".las", ".csv"])
def test_a_field_of_vectors_becomes_columns(tmp_path, suffix):
    io.write(tmp_path / f"a{suffix}", io.PointCloud(np.eye(3)[:2], {"uv": [[1, 2], [3, 4]]}))
    fields = io.read(tmp_path / f"a{suffix}").fields
    assert (fields["uv_0"].tolist(), fields["uv_1"].tolist()) == ([1, 3], [2, 4])


@pytest.mark.parametrize(
    ("name", "point", "fields", "message"),
    [
        ("a.laz", np.nan, {}, "point 1 is not finite"),
        ("a.laz", 0, {"intensity": [0.5]}, "can't hold 0.5"),
        ("a.las", 0, {"name": ["oak"]}, "only numbers"),
        ("a.ply", 0, {"name": ["oak"]}, "no type for"),
        ("a.ply", 0, {"time": [2**60 + 1]}, "no type for"),
        ("a.csv", 0, {"X": [1]}, "two columns"),
        ("a.npz", 0, {"thing": [{}]}, "pickling"),
        ("a.obj", 0, {}, "can't be written"),
    ],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, name, point, fields, message):
    (tmp_path / name).write_text("precious")
    with pytest.raises(io.FileFormatError, match=message):
        io.write(tmp_path / name, io.PointCloud([[point, 0, 0]], fields))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 2)),), r"points must have shape \(N, 3\), got \(2, 2\)"),
        ((np.eye(3), {"label": [1, 2]}), "field 'label' must have 3 rows"),
        ((np.eye(3), {}, [[0, 1, 3]]), "triangle 1 uses vertex 3"),
        ((np.eye(3), {}, [[0, 1, 1.5]]), "faces must be integers"),
    ],
)
def test_a_cloud_checks_its_arrays(arguments, message):
    with pytest.raises(ValueError, match=message):
        io.PointCloud(*arguments)
