"""The clouds that the examples read."""

import numpy as np
import pytest

from support.cloud_files import CloudError
from support.clouds import load_sweep
from sweeps import striped_ground


def test_the_layout_is_told_from_the_contents(tmp_path):
    kitti = striped_ground(100)  # whose size suits both layouts
    kitti[7, 1] = np.nan
    kitti.tofile(tmp_path / "kitti.bin")
    nuscenes = np.column_stack([kitti * [1, 1, 1, 255], np.arange(100) % 32]).astype(np.float32)
    nuscenes[7] = np.nan
    nuscenes.tofile(tmp_path / "nu.pcd.bin")
    for name in ("kitti.bin", "nu.pcd.bin"):
        cloud = load_sweep(tmp_path / name)
        np.testing.assert_array_equal(cloud.xyz, np.delete(kitti, 7, 0)[:, :3])
        np.testing.assert_allclose(cloud.values, np.delete(kitti, 7, 0)[:, 3:], atol=1e-2)


@pytest.mark.parametrize(("name", "points"), [("kitti_000000.bin", 115_384), ("nuscenes_sweep.bin", 34_688)])
def test_real_sweeps(data_folder, name, points):
    assert len(load_sweep(data_folder / "data" / name).xyz) == points


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "holds no finite points"),
        (striped_ground().tobytes()[:-3], "not rows of 4 float32"),
        (np.ones((21, 5), np.float32).tobytes()[:-4], "not rows of 5 float32"),
        (striped_ground().astype(np.float64).tobytes(), "does not hold metres"),
        (b"1.0 2.0 3.0 0.5\n" * 100, "does not hold metres"),
    ],
    ids=["missing", "empty", "truncated", "truncated nuScenes", "float64", "text"],
)
def test_an_unusable_file_says_why(tmp_path, content, message):
    if content is not None:
        (tmp_path / "sweep.bin").write_bytes(content)
    with pytest.raises(CloudError, match=message):
        load_sweep(tmp_path / "sweep.bin")


@pytest.mark.parametrize("count", [200, 201, 5000])
@pytest.mark.parametrize("extra", ["none", "colours", "normals", "waymo", "seven"])
def test_another_width_is_read_only_when_told(tmp_path, count, extra):
    random = np.random.default_rng(0)
    sweep = striped_ground(count)
    others = {
        "none": sweep[:, :0],
        "colours": random.integers(256, size=(count, 3)),
        "normals": random.uniform(-1, 1, (count, 3)),
        "waymo": np.column_stack([sweep[:, 3], random.uniform(0, 0.1, count), np.full(count, -1)]),
        "seven": random.uniform(0, 1, (count, 4)),
    }[extra]
    rows = np.column_stack([sweep[:, :3], others]).astype(np.float32)
    rows.tofile(tmp_path / "sweep.bin")
    with pytest.raises(CloudError, match="--columns"):
        load_sweep(tmp_path / "sweep.bin")
    cloud = load_sweep(tmp_path / "sweep.bin", columns=rows.shape[1])
    np.testing.assert_array_equal(cloud.xyz, sweep[:, :3])
    assert cloud.values.shape == (count, extra != "none")
    assert ((cloud.values >= 0) & (cloud.values <= 1)).all()


def _write_ply(path, rows, text=False):
    plyfile = pytest.importorskip("plyfile", reason="needs plyfile, from the examples extra")
    vertices = np.rec.fromarrays(rows.T, names="x,y,z,intensity")
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], text=text).write(path)


def _write_pcd(path, rows, encoding):
    pypcd4 = pytest.importorskip("pypcd4", reason="needs pypcd4, from the examples extra")
    pypcd4.PointCloud.from_xyzi_points(rows).save(path, pypcd4.Encoding(encoding))


def _write_las(path, rows, origin=(0, 0, 0)):
    laspy = pytest.importorskip("laspy", reason="needs laspy, from the examples extra")
    header = laspy.LasHeader(point_format=3)
    header.scales, header.offsets = np.full(3, 1e-5), np.array(origin, float)
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = (rows[:, :3].astype(float) + origin).T
    cloud.intensity = (65_535 * rows[:, 3]).astype(np.uint16)
    cloud.write(path)


WRITERS = {
    "binary.ply": _write_ply,
    "text.PLY": lambda path, rows: _write_ply(path, rows, text=True),
    "text.pcd": lambda path, rows: _write_pcd(path, rows, "ascii"),
    "binary.pcd": lambda path, rows: _write_pcd(path, rows, "binary"),
    "compressed.pcd": lambda path, rows: _write_pcd(path, rows, "binary_compressed"),
    "cloud.las": _write_las,
    "cloud.npy": np.save,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_cloud_or_says_that_it_is_cut_short(tmp_path, name):
    rows, path = striped_ground(), tmp_path / name
    WRITERS[name](path, rows)
    cloud = load_sweep(path)
    np.testing.assert_allclose(np.column_stack([cloud.xyz, cloud.values]), rows, atol=1e-4)
    with pytest.raises(CloudError, match=r"only for a \.bin file"):
        load_sweep(path, columns=4)
    path.write_bytes(path.read_bytes()[: -34 * 16])
    with pytest.raises(CloudError, match=r"cannot be read|its header says"):
        load_sweep(path)


def test_a_survey_keeps_its_millimetres(tmp_path, capsys):
    rows = striped_ground()
    _write_las(tmp_path / "survey.las", rows, origin=(500_000, 5_428_000, 300))
    xyz = load_sweep(tmp_path / "survey.las").xyz
    np.testing.assert_allclose(xyz - xyz[0], rows[:, :3] - rows[0, :3], atol=1e-4)
    assert "5428000.0, 298.0] is subtracted" in capsys.readouterr().out


def test_packed_colours(tmp_path):
    pytest.importorskip("pypcd4", reason="needs pypcd4, from the examples extra")
    header = (
        "FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F U\nCOUNT 1 1 1 1\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA ascii"
    )
    (tmp_path / "one.pcd").write_text(f"VERSION 0.7\n{header}\n1 2 3 {0xFF3300}\n")
    np.testing.assert_allclose(load_sweep(tmp_path / "one.pcd").values, [[1, 0.2, 0]])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ones((3, 500)), r"not \[3, 500\]"),
        (np.ones(9), r"not \[9\]"),
        (np.ones(2, [("x", "f4")]), "has no 'y'"),
    ],
)
def test_an_array_of_another_shape_says_so(tmp_path, rows, message):
    np.save(tmp_path / "cloud.npy", rows)
    with pytest.raises(CloudError, match=message):
        load_sweep(tmp_path / "cloud.npy")
