"""The posteriors of the scorer's two linear models, and their storage in a snapshot."""

from dataclasses import replace
from typing import NamedTuple, Self

from pgcn.model.data.snapshot import Snapshot
from pgcn.model.recipes.live import gating_fit
from pgcn.model.recipes.live.gating_fit import GaussianWeights

_SNAPSHOT_KEYS = "balance", "calibration"  # in the order of the fields


class ScorerWeights(NamedTuple):
    gating: GaussianWeights
    calibration: GaussianWeights

    @classmethod
    def build_prior(
        cls, item_count: int, previous: Snapshot | None = None, new_example_count: int = 0
    ) -> Self:
        """Return the default prior or, in a warm run, the decayed posterior of `previous`."""
        default = cls(
            gating_fit.build_gating_prior(), gating_fit.build_calibration_prior(item_count)
        )
        if previous is None:
            return default
        priors = []
        for key, prior in zip(_SNAPSHOT_KEYS, default, strict=True):
            posterior = GaussianWeights(
                previous.encoder[key], previous.training[f"{key}/precision"]
            )
            priors.append(gating_fit.decay_posterior(posterior, prior, new_example_count))
        return cls(*priors)

    def add_to_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with the weights for serving, and the precisions for a warm start."""
        encoder, training = dict(snapshot.encoder), dict(snapshot.training)
        for key, posterior in zip(_SNAPSHOT_KEYS, self, strict=True):
            encoder[key], training[f"{key}/precision"] = posterior.weights, posterior.precision
        return replace(snapshot, encoder=encoder, training=training)
