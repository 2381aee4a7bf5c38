import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nas3d import Nas3dError
from nas3d.artifacts import images
from nas3d.stereo.images import as_views, read_disparity, read_views, write_disparity
from nas3d.stereo.metrics import disparity_errors


def test_sixteen_bits_load_like_eight_on_one_scale(tmp_path):
    cv2.imwrite(str(tmp_path / "l.png"), np.array([[0, 32896, 65535]], np.uint16))
    cv2.imwrite(str(tmp_path / "r.png"), np.array([[0, 257, 2570]], np.uint16))
    left, right = read_views(tmp_path / "l.png", tmp_path / "r.png")
    np.testing.assert_allclose(left[0, :, 0], [0, 128, 255], atol=1e-3)
    np.testing.assert_allclose(right[0, :, 0], [0, 1, 10], atol=1e-3)


@pytest.mark.parametrize(
    ("values", "kind"), [([0, 819, 4095], np.uint16), ([0, 0.2, 1], float), ([0, 51, 255], float)]
)
def test_twelve_bit_and_float_views_use_the_whole_range(values, kind):
    view = np.array([values], kind)
    np.testing.assert_allclose(as_views(view, view)[0][0, :, 0], [0, 51, 255], atol=1e-3)


def test_colour_is_rgb_and_alpha_is_dropped(tmp_path):
    cv2.imwrite(str(tmp_path / "blue é.png"), np.array([[[200, 0, 0, 255]]], np.uint8))
    assert read_views(*[tmp_path / "blue é.png"] * 2)[0].tolist() == [[[0, 0, 200]]]


def test_kitti_png(tmp_path):
    cv2.imwrite(str(tmp_path / "d.png"), np.array([[0, 256, 12928]], np.uint16))
    values = read_disparity(tmp_path / "d.png")
    np.testing.assert_array_equal(values, [[np.nan, 1, 50.5]])
    write_disparity(tmp_path / "copy.png", values)
    np.testing.assert_array_equal(read_disparity(tmp_path / "copy.png"), values)
    with pytest.raises(Nas3dError, match=r"at most 255\.996 px.*300\.0"):
        write_disparity(tmp_path / "far.png", np.array([[300.0]]))
    assert not (tmp_path / "far.png").exists()


@pytest.mark.parametrize(("order", "scale"), [("<", b"-1.0"), (">", b"1.0"), ("<", b"-0.003922")])
def test_pfm_in_each_byte_order(tmp_path, order, scale):
    body = struct.pack(f"{order}4f", 1, 2, 3, float("inf"))
    (tmp_path / "d.pfm").write_bytes(b"Pf\n2 2\n" + scale + b"\n" + body)
    np.testing.assert_array_equal(read_disparity(tmp_path / "d.pfm"), [[3, np.nan], [1, 2]])


def test_written_pfm_opens_in_opencv(tmp_path):
    values = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    write_disparity(tmp_path / "d.pfm", values)
    np.testing.assert_array_equal(cv2.imread(str(tmp_path / "d.pfm"), cv2.IMREAD_UNCHANGED), values)


@given(header=st.text("Pf019 -.e\n", max_size=16), body=st.binary(max_size=20))
def test_any_pfm_gives_a_map_or_our_error(tmp_path_factory, header, body):
    path = tmp_path_factory.getbasetemp() / "fuzz.pfm"
    path.write_bytes(b"Pf\n" + header.encode() + body)
    try:
        assert read_disparity(path).ndim == 2
    except Nas3dError as error:
        assert "fuzz.pfm" in str(error)


def test_a_huge_pfm_header_is_refused_without_allocating(tmp_path):
    (tmp_path / "d.pfm").write_bytes(b"Pf\n999999999 999999999\n-1\n1234")
    with pytest.raises(Nas3dError, match="cut short"):
        read_disparity(tmp_path / "d.pfm")


def test_a_pickled_array_is_never_opened(tmp_path):
    np.save(tmp_path / "d.npy", np.array([{}], object))
    with pytest.raises(Nas3dError, match="not a plain numeric array"):
        read_disparity(tmp_path / "d.npy")


def test_errors_count_known_pixels_only():
    truth = np.array([10, 10, 100, 100, np.nan])
    figures = disparity_errors(np.array([10, 11.5, 104, 106, 0]), truth)
    assert figures == {"epe": 11.5 / 4, "bad1": 75, "bad2": 50, "d1": 25}
    assert disparity_errors(np.full(5, np.nan), truth)["bad2"] == 100


@pytest.mark.parametrize("suffix", sorted(images.IMAGE_SUFFIXES))
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"view{suffix}"
    cv2.imwrite(str(path), np.zeros((40, 50, 1 if suffix == ".pgm" else 3), np.uint8))
    monkeypatch.setattr(images, "MAX_PIXELS", 40 * 50)
    assert images.decode(path).shape[:2] == (40, 50)
    monkeypatch.setattr(images, "MAX_PIXELS", 40 * 50 - 1)
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(Nas3dError, match=r"view.*1,999 pixels"):
        images.decode(path)


def test_the_limit_holds_where_only_the_decoder_reads_the_header(tmp_path, monkeypatch):
    cv2.imwrite(str(path := tmp_path / "view.hdr"), np.zeros((40, 50, 3), np.float32))
    monkeypatch.setattr(images, "MAX_PIXELS", 40 * 50 - 1)
    with pytest.raises(Nas3dError, match=r"view.*1,999 pixels"):
        images.decode(path)
