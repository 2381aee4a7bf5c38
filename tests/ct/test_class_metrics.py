import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtr, ndtri
from sklearn import metrics

from nas3d.ct.calibration import Calibration
from nas3d.ct.metrics import NAMES, Cases, auc_difference, class_metrics, fold_summary


def figures(labels, scores, patients=None):
    probabilities = np.column_stack([1 - np.array(scores), scores])
    cases = Cases.of_scans(labels, probabilities, patients or range(len(labels)))
    return class_metrics(cases, ["healthy", "covid"], "covid")


def test_a_constant_answer_is_shown_up():
    found = figures([0] * 95 + [1] * 5, [0.1] * 100)
    assert (found["accuracy"], found["sensitivity"]) == (0.95, 0)
    assert (found["balanced_accuracy"], found["auc"]) == (0.5, 0.5)
    assert found["precision"] is None
    assert found["undefined"][0] == "no case was called 'covid'"
    assert "every case has the same probability" in found["undefined"][1]
    assert found["confusion"] == [[95, 0], [5, 0]]


def test_a_one_class_fold_is_undefined_with_its_reason():
    folds = [figures([1] + [0] * 10, [rank - 0.05, *np.arange(10) / 10]) for rank in (0.8, 0.9)]
    summary = fold_summary([*folds, figures([0, 0], [0.2, 0.7])])
    assert (summary["auc_mean"], summary["folds_with_auc"], len(summary["folds"])) == (0.85, 2, 3)
    assert summary["folds"][2] == {"auc": None, "undefined": ["no case is 'covid'"]}


def test_each_case_counts_once():
    found = figures([0, 0, 1, 1, 1], [0.1, 0.2, 0.9, 0.8, 0.3])
    assert (found["n"], found["accuracy"]) == (5, 0.8)


def test_a_patient_is_one_case_unless_their_labels_differ():
    found = figures([1, 1, 1, 0, 1], [0.9, 0.9, 0.1, 0.2, 0.8], ["a", "a", "a", "b", "b"])
    assert (found["n"], found["patients"], found["accuracy"]) == (3, 2, 1)


def test_more_scans_of_the_same_patients_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    labels, scores, patients = [0, 1] * 20, rng.random(40).tolist(), [i // 2 for i in range(40)]
    once, thrice = figures(labels, scores, patients), figures(labels * 3, scores * 3, patients * 3)
    assert once["auc_ci"] == thrice["auc_ci"]
    assert once["auc_ci"][0] < once["auc"] < once["auc_ci"][1]


@settings(max_examples=25)
@given(seed=st.integers(0, 999), classes=st.integers(2, 4))
def test_figures_equal_scikit_learns(seed, classes):
    rng = np.random.default_rng(seed)
    labels, counts = np.arange(60) % classes, rng.integers(1, 5, (60, classes))
    probabilities = counts / counts.sum(1, keepdims=True)  # with many ties
    found, said = Cases.of_scans(labels, probabilities, range(60)).point(), probabilities.argmax(1)
    average, scores = ("binary", probabilities[:, 1]) if classes == 2 else ("macro", probabilities)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores, multi_class="ovr"))
    assert found["f1"] == pytest.approx(metrics.f1_score(labels, said, average=average))
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, said)
    )
    assert found["precision"] == pytest.approx(
        metrics.precision_score(labels, said, average=average)
    )


def test_no_interval_has_zero_width():
    found = figures([0, 1] * 13, [0.1, 0.9] * 13)
    assert found["accuracy_ci"] == pytest.approx([0.87, 1], abs=0.005)
    assert found["brier_ci"][0] < found["brier"] < found["brier_ci"][1]
    for name in set(NAMES) - {"brier", "calibration_slope"}:
        assert found[f"{name}_ci"][0] < 0.95 < found[name] == found[f"{name}_ci"][1] == 1
    cases = Cases.of_scans([0, 1] * 13, np.tile(np.eye(2), (13, 1)), range(26))
    gap, (low, high) = auc_difference(cases, cases)
    assert low < gap == 0 < high


@pytest.mark.parametrize("auc", [0.7, 0.99])
def test_intervals_cover_the_truth_in_small_cohorts(auc):
    rng, labels, shift = np.random.default_rng(0), np.arange(30) % 3 // 2, 2**0.5 * ndtri(auc)
    truths, hits = {"auc": auc, "sensitivity": ndtr(shift / 2)}, []
    for _ in range(200):
        scores = expit(rng.normal(shift * (labels - 0.5)))
        found = Cases.of_scans(labels, np.c_[1 - scores, scores], range(30)).estimates()
        hits.append([found[name][1][0] <= truths[name] <= found[name][1][1] for name in truths])
    assert np.mean(hits, axis=0).min() >= 0.92


def test_probabilities_are_at_the_prevalence_and_the_threshold_is_not_a_half():
    def draw(count):  # a network that trained on balanced classes, and is too sure of itself
        labels = (np.arange(count) % 20 == 0).astype(int)
        return np.c_[np.zeros(count), 4 * rng.normal(1.5 * (labels - 0.5))], labels

    rng = np.random.default_rng(0)
    fitted = Calibration.fit(*draw(200), np.array([0.95, 0.05]))
    logits, labels = draw(4000)
    probabilities = fitted.probabilities(logits)
    assert probabilities[:, 1].mean() == pytest.approx(0.05, abs=0.02)
    assert metrics.brier_score_loss(labels, probabilities[:, 1]) < 0.05 * 0.95
    found = Cases.of_scans(labels, probabilities, range(4000), fitted.thresholds).point()
    assert min(found["sensitivity"], found["specificity"]) > 0.6
