"""Experiments: starting and stopping one, and the running totals of its variants."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError
from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from pgcn import times
from pgcn.errors import Conflict, NotFound, UserError
from pgcn.model.ranking.filter_language import FilterError
from pgcn.options import SavedOptions
from pgcn.store import schema
from pgcn.store.analytics import placements, variant_options
from pgcn.store.analytics.variant_options import Options
from pgcn.store.schema import experiments

Metric = Literal["conversion", "revenue_per_user", "click_rate"]


class VariantConfig(NamedTuple):
    name: str
    weight: float
    options: dict[str, Any]  # override the placement's options
    holdout: bool = False  # if true, the shop shows its own recommendations


class VariantTotals(NamedTuple):
    """The totals of one variant's users. Money is multiplied by `conversions.MONEY_SCALE`."""

    users: int = 0
    lists: int = 0  # unaffected by later merges and erasures
    clicks: int = 0
    clickers: int = 0
    purchases: int = 0
    buyers: int = 0
    revenue: int = 0
    revenue_squared: int = 0  # the sum over users of their squared revenue
    anonymous_lists: int = 0  # excluded from all other totals


class Experiment(NamedTuple):
    number: int
    name: str
    placement: str
    metric: Metric
    variants: list[VariantConfig]  # the control first
    started_at: int
    stopped_at: int | None
    adopted: str | None
    is_final: bool  # if true, `totals` are no longer updated
    is_simulated: bool
    totals: list[VariantTotals]
    base_options: Options = MappingProxyType({})  # the placement's options at the start
    dropped_rules: dict[str, list[Any]] | None = None  # by the adoption
    placement_options: Options | None = None  # as of now; None if the placement is deleted

    def find_dropped_rules(self, variant: VariantConfig) -> dict[str, list[Any]]:
        """Return the placement's rules that adopting `variant` removes, or has removed."""
        if self.adopted or variant.holdout:
            return (self.dropped_rules or {}) if self.adopted == variant.name else {}
        return variant_options.find_dropped_rules(
            variant.options, self.base_options, self.placement_options or {}
        )

    def resolve_options(self, variant: VariantConfig) -> dict[str, Any]:
        """Return the options that `variant` serves now.

        Raises:
            Conflict: With the placement's new restrictions, they exceed a limit.
        """
        try:
            options = variant_options.resolve_options(
                variant.options, self.base_options, self.placement_options or {}
            )
            SavedOptions.model_validate(options)
        except FilterError, ValidationError:
            raise Conflict(
                f"variant {variant.name!r} of experiment {self.name!r} would have too many rules "
                "together with the placement's: remove some, or stop the experiment"
            ) from None
        return options


def start_experiment(
    connection: Connection,
    name: str,
    placement: str,
    variants: Sequence[VariantConfig],
    metric: Metric = "conversion",
    simulated_since: int | None = None,
) -> None:
    """Start an experiment. Repeating the call for a running one with equal arguments is a no-op.

    Args:
        variants: The control first.
        simulated_since: Marks the experiment as simulated, with this start timestamp.

    Raises:
        Conflict: `name` is used by a stopped or different experiment, or `placement` has one
            running.
        NotFound: There is no such `placement`.
    """
    for existing in _select_experiments(connection, experiments.c.name == name):
        if existing.stopped_at:
            raise Conflict(f"experiment {name!r} has ended: choose another name")
        if (existing.placement, existing.variants, existing.metric) != (
            placement,
            list(variants),
            metric,
        ):
            raise Conflict(f"experiment {name!r} cannot be edited: stop it, and start another")
        return
    base_options = placements.get_placement(connection, placement).options
    placements.require_no_experiment(connection, placement)
    row = {
        "name": name,
        "placement": placement,
        "metric": metric,
        "variants": [variant._asdict() for variant in variants],
        "started_at": simulated_since or times.now(),
        "is_final": False,
        "is_simulated": simulated_since is not None,
        "totals": [{} for _ in variants],
        "base_options": base_options,
    }
    connection.execute(insert(experiments), row)
    placements.increment_edit_count(connection)


def require_distinct_variants(variants: Sequence[VariantConfig], base_options: Options) -> None:
    """Raise `UserError` if two `variants` are identical once they override `base_options`."""
    normalized = [
        None
        if variant.holdout
        else variant_options.normalize_options({**base_options, **variant.options})
        for variant in variants
    ]
    for index, options in enumerate(normalized):
        if (first := normalized.index(options)) < index:
            raise UserError(
                f"the variants “{variants[first].name}” and “{variants[index].name}” are "
                "identical, so there is nothing to compare: change one of them"
            )


def stop_experiment(connection: Connection, name: str) -> None:
    """Stop the experiment, if it is running."""
    if not (experiment := get_experiment(connection, name)).stopped_at:
        update_experiment(connection, experiment.number, stopped_at=times.now())
        placements.increment_edit_count(connection)


def adopt_variant(connection: Connection, name: str, variant_name: str) -> None:
    """Stop the experiment, and save one variant's options in its placement."""
    experiment = get_experiment(connection, name)
    variant = next((config for config in experiment.variants if config.name == variant_name), None)
    if not variant:
        raise NotFound(f"experiment {name!r} has no variant {variant_name!r}")
    if variant.holdout:
        raise Conflict(f"{variant_name!r} is the shop's own shelf, which only the shop can show")
    if experiment.adopted == variant_name:
        return  # A retry must not undo the edits that were made since.
    if experiment.adopted:
        # The placement's original options were overwritten, so this variant cannot be rebuilt.
        raise Conflict(f"{experiment.adopted!r} has been adopted: edit the placement to change it")
    stop_experiment(connection, name)
    placements.require_no_experiment(connection, experiment.placement)
    placement = placements.get_placement(connection, experiment.placement)
    note = f"adopted from experiment “{name}”"
    placements.upsert_placement(
        connection, placement.name, experiment.resolve_options(variant), note
    )
    update_experiment(
        connection,
        experiment.number,
        adopted=variant_name,
        dropped_rules=experiment.find_dropped_rules(variant),
    )


def delete_experiment(connection: Connection, name: str) -> None:
    """Delete a stopped experiment. `assignments.delete_finalized` removes its assignments later."""
    if not get_experiment(connection, name).stopped_at:
        raise Conflict(f"experiment {name!r} is running: stop it first")
    connection.execute(delete(experiments).where(experiments.c.name == name))


def get_experiment(connection: Connection, name: str) -> Experiment:
    """Return the experiment, or raise `NotFound`."""
    for experiment in _select_experiments(connection, experiments.c.name == name):
        return experiment
    raise NotFound(f"there is no experiment {name!r}")


def list_experiments(connection: Connection) -> list[Experiment]:
    """Return all experiments, newest first."""
    return _select_experiments(connection)


def list_running(connection: Connection) -> list[Experiment]:
    """Return the experiments that have not been stopped, newest first."""
    return _select_experiments(connection, experiments.c.stopped_at.is_(None))


def get_unfinalized(connection: Connection) -> dict[int, Experiment]:
    """Return the experiments whose totals are still updated, by number."""
    return {
        experiment.number: experiment
        for experiment in _select_experiments(connection, ~experiments.c.is_final)
    }


def get_end_time(connection: Connection, number: int) -> int:
    """Return the stop timestamp: now for a running experiment, and 0 for a deleted one."""
    end = func.coalesce(experiments.c.stopped_at, times.now())
    return connection.scalar(select(end).where(experiments.c.number == number)) or 0


def add_totals(connection: Connection, deltas: Mapping[tuple[int, int], Counter[str]]) -> None:
    """Add `deltas` to the totals of unfinalized experiments.

    Args:
        deltas: For each (experiment number, variant index), increments by `VariantTotals` field.
    """
    for number in {number for number, _ in deltas}:
        is_unfinalized = experiments.c.number == number, ~experiments.c.is_final
        if stored := connection.scalar(select(experiments.c.totals).where(*is_unfinalized)):
            totals = [Counter(counts) for counts in stored]
            for variant, total in enumerate(totals):
                total.update(deltas.get((number, variant), ()))
            update_experiment(connection, number, totals=totals)


def update_experiment(connection: Connection, number: int, **fields: object) -> None:
    """Set the columns in `fields`."""
    connection.execute(update(experiments).where(experiments.c.number == number).values(fields))


def _select_experiments(
    connection: Connection, *conditions: ColumnElement[bool]
) -> list[Experiment]:
    query = (
        select(experiments, schema.placements.c.options)
        .outerjoin(schema.placements, schema.placements.c.name == experiments.c.placement)
        .where(*conditions)
        .order_by(experiments.c.number.desc())
    )
    return [
        Experiment(*row)._replace(
            variants=[VariantConfig(**variant) for variant in row.variants],
            totals=[VariantTotals(**totals) for totals in row.totals],
        )
        for row in connection.execute(query)
    ]
