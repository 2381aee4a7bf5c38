"""The task of `ct_families`: a contest for each finding and fold, and their ensemble."""

from __future__ import annotations

import logging
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nas3d.artifacts.files import write_json
from nas3d.artifacts.run import COHORT, Plan
from nas3d.artifacts.tensors import save_tensors
from nas3d.backends.registry import CPU, local_target
from nas3d.ct.cohort.build import summary
from nas3d.ct.cohort.store import Row, read_cohort
from nas3d.ct.families.contest import Contest, family_task
from nas3d.ct.families.encoded import ENCODER_FILE
from nas3d.ct.families.ensemble import Ensemble
from nas3d.ct.families.family import CACHE, SIZES, space_arguments
from nas3d.ct.families.members import Votes, held_out
from nas3d.ct.families.verdict import (
    VERDICT,
    Verdict,
    best_of_each,
    read_verdict,
    votes_of,
    write_verdict,
)
from nas3d.ct.predictions import FoldTest, finding_folder, record_test
from nas3d.ct.preparation import affordable_voxels, fold_count, prepare_cohort
from nas3d.ct.task import USUAL_MINUTES, CtTask, mean_metrics
from nas3d.errors import Nas3dError
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.subnets import Subnets
from nas3d.search_spaces.ct_families import ON_SLICES
from nas3d.search_spaces.pretrained_features import download_weights
from nas3d.search_spaces.slice_ct import ENCODER, is_cube, slice_encoder
from nas3d.space import Arch
from nas3d.train.config import Config, fresh_space, pinned_choices
from nas3d.train.recipe import Recipe
from nas3d.train.task import Batch

_LUNG_PERCENT, _SKULL_PERCENT = 8, 12  # of the body
log = logging.getLogger("nas3d")


@dataclass(frozen=True)
class FamiliesTask(CtTask, Recipe):
    def prepare(self, run: Path, minutes: float | None, device: torch.device) -> None:
        prepare_cohort(run / COHORT, self._source, self.options, self.seed, lambda _: math.inf)
        cohort = read_cohort(run / COHORT)
        contests = fold_count(cohort, self.options) * len(cohort.targets())
        voxels = affordable_voxels((minutes or USUAL_MINUTES) / contests, device.type == "cuda")
        voxels = math.prod(self.options.volume) if self.options.volume else voxels
        sizes = {"whole_voxels": float(voxels), "focal": not is_cube(cohort.preprocessing.size)}
        write_json(run / SIZES, sizes, sealed=True)

    def space_arguments(self) -> Mapping[str, object]:
        return space_arguments(self.run_folder, self.test_fold, self.finding, self.mirrored)

    def deployed(self, network: nn.Module) -> nn.Module:
        return network

    def run(self, network: nn.Module, batch: Batch) -> Any:
        """Only to calibrate a probe, so one scan serves."""
        return network(batch["volume"][:1])

    def used_scans(self) -> list[Row]:
        rows = read_cohort(self.run_folder / COHORT).scans
        return rows if len(self.folds()) > 1 else [row for row in rows if row["split"] != "test"]

    @property
    def contest_folder(self) -> Path:
        cohort = read_cohort(self.run_folder / COHORT)
        folder = finding_folder(self.run_folder, cohort, self.finding)
        return folder / f"fold-{self.test_fold}" if self.test_fold else folder

    def search(self, config: Config, plan: Plan, deadline: float) -> Mapping[str, object]:
        """Each fold searches anew, so its test scans choose nothing."""
        run, skipped = self.run_folder, self._without_encoder(config)
        log_costs = {}
        if config.cost != "none":
            subnets = Subnets(self, fresh_space(config, self))
            log_costs = ThisMachine(subnets, local_target(CPU)).log_costs(config.cost)
        tasks = [task for finding in self.findings() for task in finding.folds()]
        waiting = [task for task in tasks if not (task.contest_folder / VERDICT).exists()]
        deadline -= sum(
            read_verdict(t.contest_folder)["seconds"] for t in tasks if t not in waiting
        )
        for number, task in enumerate(waiting):
            if len(tasks) > 1:
                log.info("search %d of %d", tasks.index(task) + 1, len(tasks))
            start, space = time.monotonic(), fresh_space(config, task)
            own = start + (deadline - start) / (len(waiting) - number)
            setting = config, plan, own, deadline, log_costs, task._windows(), dict(skipped)
            contest = Contest(task, space, task.contest_folder, *setting)
            candidates = contest.run()
            write_verdict(
                task, space, candidates, contest.skipped, config, time.monotonic() - start
            )
        cohort, results = read_cohort(run / COHORT), [t._result(config) for t in self.findings()]
        shutil.rmtree(run / CACHE, ignore_errors=True)
        steps = sum(
            row["steps"] for t in tasks for row in read_verdict(t.contest_folder)["candidates"]
        )
        found = dict(zip(cohort.findings, results, strict=False))
        return {"steps": steps, "cohort": summary(cohort)} | (
            {"findings": found} if found else results[0]
        )

    def _without_encoder(self, config: Config) -> dict[str, str]:
        """Keep the slice encoder in the run; or return why its families cannot be tried."""
        space = fresh_space(config, self)
        family = pinned_choices(config, space).get("family", "")
        needy = [name for name in ON_SLICES if name in space.choices["family"]]
        if (self.run_folder / ENCODER_FILE).exists() or family not in ("", *needy):
            return {}
        weights = config.space_options.get("weights")
        if self.cohort.synthetic and not (weights or family):
            return dict.fromkeys(needy, "phantoms are not worth a download")
        try:
            encoder = slice_encoder(weights or download_weights(ENCODER))
        except Nas3dError as error:
            if weights or family:
                raise
            log.warning("the search goes on without pretrained slice features, as %s", error)
            return dict.fromkeys(needy, "its pretrained weights could not be fetched")
        save_tensors(self.run_folder / ENCODER_FILE, encoder.state_dict())
        return {}

    def _windows(self) -> list[str]:
        """Those worth trying, by what the training scans hold."""
        if not self.space_arguments()["window_hu"]:
            return ["wide"]
        traits = [self.cohort.scans[scan].get("traits", {}) for scan in self.scans.training]
        lung, bone = (np.median([own.get(name, 0) for own in traits]) for name in ("lung", "bone"))
        if lung > _LUNG_PERCENT:
            return ["lung", "tissue"]
        return ["brain", "wide"] if bone > _SKULL_PERCENT else ["wide", "tissue"]

    def verdicts(self) -> list[Verdict]:
        """Of each fold."""
        return [read_verdict(task.contest_folder) for task in self.folds()]

    def votes(self) -> Votes:
        """Those of all folds. The view that makes the maps comes first."""
        return votes_of(self.run_folder, self.verdicts())

    def _result(self, config: Config) -> dict[str, object]:
        tests = [task._fold_test(config) for task in self.folds()]
        result: dict[str, object] = {"search": self.verdicts()}
        if any(len(test.scans) for test in tests):
            result["test"] = record_test(self.contest_folder, self.cohort, tests)
        return result

    def _fold_test(self, config: Config) -> FoldTest:
        votes, logits = votes_of(self.run_folder, [read_verdict(self.contest_folder)]), 0.0
        for member, weight in votes:
            family = family_task(self, member.arch, config)
            network = family.network(self.run_folder / member.folder, member.arch)
            scans, own = family.logits(network, "test")
            logits = logits + weight * (member.scale * own + member.offsets)
        calibration = self.calibration(*held_out(votes))
        return FoldTest(scans, calibration.probabilities(np.array(logits)), calibration.thresholds)

    def held_out(self, votes: Votes) -> tuple[np.ndarray, np.ndarray]:
        """With folds, no scan is new to all networks, so each counts with those it is new to."""
        return held_out(votes, whole=len(self.folds()) == 1)

    def held_out_logits(self, model: object) -> tuple[np.ndarray, np.ndarray]:
        scans, logits = self.held_out(self.votes())
        validating = np.isin(scans, self.scans.within("val"))
        return scans[validating], logits[validating]

    def validate(self, network: Any) -> dict[str, float]:
        pairs = zip(self.findings(), network.findings, strict=True)
        return mean_metrics([task.metrics_of(*task.held_out(jury.votes)) for task, jury in pairs])

    def networks(self, config: Config) -> Iterator[tuple[Arch, nn.Module]]:
        """The whole ensemble, then ever smaller parts of it, then other candidates' networks."""
        space, findings, tried = fresh_space(config, self), self.findings(), []
        whole = [task.votes() for task in findings]
        counts = [max(map(len, whole)) >> halvings for halvings in range(8)]
        options = [[votes[:count] for votes in whole] for count in counts if count]
        runners_up = [best_of_each(self.run_folder, task.verdicts()[0]) for task in findings]
        for place in range(max(map(len, runners_up))):
            options.append([[(own[min(place, len(own) - 1)], 1.0)] for own in runners_up])
        for option in options:
            scaled = [[(m, w / sum(w for _, w in votes)) for m, w in votes] for votes in option]
            if scaled not in tried:
                tried.append(scaled)
                yield scaled[0][0][0].arch, Ensemble(self.run_folder, space, scaled)
