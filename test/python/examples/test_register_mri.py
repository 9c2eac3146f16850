import re

import numpy as np
import pytest
import torch

from helpers import ROOT, run_python
from support.volumes import ScanError, default_scan_path, load_scan


def blobs():
    """A smooth volume with no symmetry."""
    coarse = torch.rand(1, 1, 6, 5, 4)
    return torch.nn.functional.interpolate(coarse, size=(40, 36, 30), mode="trilinear")[0, 0].numpy()


def recovered_angles(picture, *arguments):
    for extra in ("matplotlib", "tqdm"):
        pytest.importorskip(extra, reason=f"needs {extra}, from the examples extra")
    printed = run_python(ROOT / "examples" / "register_mri.py", "--out", picture, *arguments)
    assert picture.read_bytes().startswith(b"\x89PNG")
    return [float(angle) for angle in re.findall(r"(?:trilinear_grid|grid_sample) +(\S+) +\S+ ms", printed)]


@pytest.fixture
def nibabel():
    return pytest.importorskip("nibabel", reason="needs nibabel, from the examples extra")


@pytest.mark.usefixtures("nibabel")
def test_registers_the_default_scan(tmp_path):
    assert recovered_angles(tmp_path / "out.png") == pytest.approx([15, 15], abs=0.2)


def test_registers_a_users_file(tmp_path, device):
    np.savez(tmp_path / "scan.npz", image=blobs(), affine=np.eye(4))
    arguments = [tmp_path / "scan.npz", "--angle", -10, "--spacing", 1, 1, 2, "--device", device]
    assert recovered_angles(tmp_path / "out.png", *arguments) == pytest.approx([-10, -10], abs=0.2)


SAVED_FORMS = {
    "fortran_order": np.asfortranarray,
    "big_endian": lambda volume: volume.astype(">f8"),
    "unit_axes": lambda volume: volume[None, ..., None],
    "hounsfield": lambda volume: (volume * 30000 - 1024).astype(np.int16),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_however_it_is_saved_it_is_the_same_scan(tmp_path, form):
    volume = blobs()
    np.save(tmp_path / "plain.npy", volume)
    np.save(tmp_path / "other.npy", SAVED_FORMS[form](volume))
    plain, other = (load_scan(tmp_path / name).voxels for name in ("plain.npy", "other.npy"))
    torch.testing.assert_close(other, plain, rtol=0, atol=1e-3)


def test_holes_become_background(tmp_path):
    volume = blobs()
    volume[0, 0, :3] = [np.nan, np.inf, -np.inf]
    np.save(tmp_path / "scan.npy", volume)
    voxels = load_scan(tmp_path / "scan.npy").voxels
    assert voxels[0, 0, :3].tolist() == [0, 0, 0]
    assert voxels.max() == 1


def test_nifti_gives_its_first_frame_upright_with_its_spacing(tmp_path, nibabel):
    volume = blobs()
    np.save(tmp_path / "scan.npy", volume)
    series = np.stack([volume[::-1], np.zeros_like(volume)], 3)
    nibabel.save(nibabel.Nifti1Image(series, np.diag([-1, 2, 3, 1])), tmp_path / "scan.nii.gz")
    scan = load_scan(tmp_path / "scan.nii.gz")
    assert torch.equal(scan.voxels, load_scan(tmp_path / "scan.npy").voxels)
    assert scan.spacing.tolist() == [1, 2, 3]


def save_with_sform(nibabel, path, sform):
    """Its pixdim is 1 on every axis."""
    header = nibabel.Nifti1Header()
    header["sform_code"] = 1
    header["srow_x"], header["srow_y"], header["srow_z"] = sform
    nibabel.save(nibabel.Nifti1Image(blobs(), None, header), path)


@pytest.mark.parametrize(
    ("sform", "shape"),
    [
        ([[4, 0, 0, 0], [0, 2, 0, 0], [0, 0, 3, 0]], (40, 36, 30)),
        ([[0, 0, 4, 0], [-2, 0, 0, 0], [0, 3, 0, 0]], (30, 40, 36)),
    ],
)
def test_the_sform_gives_the_spacing(tmp_path, nibabel, sform, shape):
    save_with_sform(nibabel, tmp_path / "scan.nii", sform)
    scan = load_scan(tmp_path / "scan.nii")
    assert (scan.voxels.shape, scan.spacing.tolist()) == (shape, [4, 2, 3])


def test_an_sform_of_zeros_and_minc_are_refused(tmp_path, nibabel):
    save_with_sform(nibabel, tmp_path / "scan.nii", np.zeros((3, 4)))
    with pytest.raises(ScanError, match="sform"):
        load_scan(tmp_path / "scan.nii")
    for name in ("tiny.mnc", "small.mnc"):
        with pytest.raises(ScanError, match="MINC"):
            load_scan(default_scan_path().with_name(name))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: None, "cannot be read"),
        (lambda path: path.write_bytes(b"PK\x03\x04 cut short"), "cannot be read"),
        (lambda path: np.savez(path, a=blobs(), b=blobs()), "--key; it holds: a, b"),
        (lambda path: np.savez(path, a=np.ones((4, 4, 4))), "alike"),
        (lambda path: np.savez(path, a=blobs() * 1j), "real numbers"),
    ],
    ids=["missing", "truncated", "ambiguous", "constant", "complex"],
)
def test_an_unusable_file_says_why(tmp_path, save, message):
    save(tmp_path / "scan.npz")
    with pytest.raises(ScanError, match=message):
        load_scan(tmp_path / "scan.npz")
