"""Obstacles in scenes, their weight in the loss, and their part in validation."""

import cv2
import numpy as np
import pytest
import torch
from conftest import shifted_pair

import nas3d
from nas3d.search_spaces.stereo_ops import Estimate
from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.exporter import StereoExporter
from nas3d.stereo.hazards import Hazard, hazard_pairs, risk, validation_metrics
from nas3d.stereo.loss import stereo_loss
from nas3d.stereo.metrics import thin_structures
from nas3d.stereo.scenes.obstacles import with_obstacles
from nas3d.stereo.scenes.textures import built_in_textures


@pytest.mark.parametrize("seed", range(6))
def test_obstacles_are_nearer_and_their_truth_aligns_the_views(seed):
    wall = Pair(*shifted_pair(96, 160, 8), np.full((96, 160), 8, "f"), np.ones((96, 160), bool))
    pair = with_obstacles(np.random.default_rng(seed), wall, built_in_textures(), 48)
    front = (pair.disparity != 8) & pair.visible
    assert front.any() and 9 < pair.disparity[front].min() <= pair.disparity[front].max() < 49
    rows, columns = np.indices((96, 160), np.float32)
    aligned, unaligned = (
        abs(cv2.remap(pair.right, columns - d, rows, cv2.INTER_LINEAR) - pair.left.astype("f"))[
            front
        ]
        for d in (pair.disparity, 8)
    )
    assert np.median(aligned) < np.median(unaligned) / 2


def pole():
    truth = np.full((8, 96), 4, np.float32)
    truth[:, 40:43], truth[:, 70:90] = 9, 9
    return truth


def test_a_mistake_on_a_pole_weighs_five_times_one_on_a_wall():
    truth = torch.from_numpy(pole())[None, None]
    assert np.flatnonzero(thin_structures(pole())[0]).tolist() == [40, 41, 42]
    disparity = (truth + 1).requires_grad_()
    stereo_loss(Estimate(disparity, torch.full_like(truth, 0.5)), truth).backward()
    assert disparity.grad[0, 0, 0, 41] / disparity.grad[0, 0, 0, 80] == pytest.approx(5)


def test_the_truth_of_a_dim_pair_is_enlarged_with_it():
    wall = Pair(*shifted_pair(96, 192, 8), np.full((96, 192), 8, "f"))
    pair = dict(hazard_pairs(np.random.default_rng(0), [wall], built_in_textures(), 48))[Hazard.DIM]
    assert np.isnan(pair.disparity[:, :12]).all() and (pair.disparity[:, 12:] == 12).all()
    likeness = [
        np.corrcoef(pair.left[:, 20:].flat, pair.right[:, 20 - d : -d].flat)[0, 1] for d in (8, 12)
    ]
    assert likeness[0] < 0.5 < likeness[1] and pair.left.mean() < wall.left.mean()


def test_a_network_that_misses_poles_ranks_worse_at_equal_error():
    truth, sure = pole(), np.ones((8, 96))

    def measured(on_poles, on_blanks):
        return validation_metrics(
            [
                (Hazard.NONE, truth, sure, truth),
                (Hazard.THIN, on_poles, sure, truth),
                (Hazard.BLANK, truth, sure * on_blanks, truth * np.nan),
            ]
        )

    safe, blind, rash = measured(truth, 0), measured(truth * 0 + 4, 0), measured(truth, 1)
    assert (safe["thin"], blind["thin"], rash["blank"], safe["bad2"]) == (100, 0, 100, 0)
    assert risk(safe) < risk(blind)


def test_a_graph_alone_trusts_no_blank_or_burnt_out_block():
    class Rash(torch.nn.Module):
        def forward(self, left, right, reach):
            return left[:, :1], torch.ones_like(left[:, :1])

    graph = StereoExporter(None).graph(Rash(), {"max_disparity": 32})
    view = torch.randint(200, (1, 70, 250, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    view[:, :32, :32], view[:, :, 128:] = 255, 90
    confidence = graph(view, view)[1][0, 0]
    assert confidence.shape == (70, 250)
    assert not confidence[:32, :32].any() and not confidence[:, 160:].any()
    assert confidence[32:, :160].all()


def test_a_bundles_figures_include_its_graphs_mask(bundle):
    assert nas3d.load(bundle).manifest["validation"]["blank"] == 0
