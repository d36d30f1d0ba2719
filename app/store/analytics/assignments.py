"""Each user's variant in an experiment, with their metrics since their first served list."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from pgcn import times
from pgcn.store.analytics import conversions, experiments
from pgcn.store.analytics.experiments import Experiment
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.events import tombstones
from pgcn.store.query import Query
from pgcn.store.schema import assignments
from pgcn.validation import Event

FINALIZATION_DELAY_DAYS = 30  # For this long after a stop, late events and returns still count.

_DELETE_BATCH_SIZE = 1000
_MAX_REVENUE = 2**62  # per user, so that it fits a BIGINT


class Assignment(NamedTuple):
    user_id: str
    experiment: int
    variant: int
    joined_at: int
    clicks: int = 0
    purchases: int = 0
    revenue: float = 0


_COLUMNS = ", ".join(Assignment._fields)
# SQLite rounds doubles in JSON, and a subtracted value must equal the one that was added.
_SELECT_BY_USERS = Query("""
    SELECT CAST({collect}({array}(
        user_id, experiment, variant, joined_at, clicks, purchases, CAST(revenue AS BIGINT)
    )) AS TEXT)
    FROM {texts} AS given CROSS JOIN members WHERE user_id = given.value
""")
_IS_GIVEN = "user_id = {field[0]} AND experiment = CAST({field[1]} AS BIGINT)"
_UNASSIGNED_EXPOSURES = Query(f"""
    SELECT CAST({{collect}}({{json}}(given.value)) AS TEXT) FROM {{tuples}} AS given
    WHERE NOT EXISTS (
        SELECT 1 FROM members WHERE {_IS_GIVEN} AND joined_at <= CAST({{field[3]}} AS BIGINT))
""")
_ACTIVE_SINCE = Query("""
    SELECT CAST({collect}({field[0]}) AS TEXT) FROM {tuples} AS given WHERE EXISTS (
        SELECT 1 FROM events WHERE user_id = {field[0]} AND timestamp >= CAST({field[1]} AS BIGINT))
""")
_DELETE = Query("""
    DELETE FROM members WHERE experiment + 0 = :experiment
      AND user_id IN (SELECT value FROM {texts} AS given)
""")


def find_new_assignments(
    connection: Connection, exposures: Sequence[tuple[str, int, int, int]]
) -> list[Assignment]:
    """Return the `exposures` that no stored assignment precedes.

    Args:
        exposures: (user_id, experiment, variant, timestamp) for each served list.
    """
    return [Assignment(*row) for row in _UNASSIGNED_EXPOSURES.fetch_json(connection, exposures)]


def insert_assignments(connection: Connection, exposures: Sequence[Assignment]) -> None:
    """Assign each user to the variant of their earliest exposure."""
    # The user may have been erased or merged while the list was buffered. Tombstones have
    # whole-second timestamps, so one from the list's own second counts as later.
    probe_events = {
        assignment: Event(
            assignment.user_id, "", "", _floor_to_second(assignment.joined_at) - 1, None, None
        )
        for assignment in exposures
    }
    owners = tombstones.resolve_owners(connection, list(probe_events.values()))
    resolved = [
        assignment._replace(user_id=owner) if owner != assignment.user_id else assignment
        for assignment, event in probe_events.items()
        if (owner := owners.get(event, assignment.user_id))
    ]
    before = _load_assignments(connection, {assignment.user_id for assignment in resolved})
    _replace_assignments(connection, before, _keep_earliest([*before, *resolved]))
    since = [
        (assignment.user_id, _floor_to_second(assignment.joined_at)) for assignment in resolved
    ]
    recompute_metrics(connection, _ACTIVE_SINCE.fetch_json(connection, since))


def recompute_metrics(connection: Connection, user_ids: Collection[str]) -> None:
    """Recompute the metrics of `user_ids` after their clicks, purchases or returns change."""
    if not (before := _load_assignments(connection, user_ids)):
        return
    unfinalized = experiments.get_unfinalized(connection)
    before = [assignment for assignment in before if assignment.experiment in unfinalized]
    by_user = defaultdict(list)
    assigned_user_ids = [assignment.user_id for assignment in before]
    for events in conversions.load_for_users(connection, assigned_user_ids):
        by_user[events[0].user_id].append(events)
    after = [
        _compute_metrics(
            assignment, unfinalized[assignment.experiment], by_user[assignment.user_id]
        )
        for assignment in before
    ]
    _replace_assignments(connection, before, after)


def merge_assignments(connection: Connection, source: str, target: str) -> None:
    """Move the assignments of `source` to `target`, keeping the earliest in each experiment."""
    if source_assignments := _load_assignments(connection, [source]):
        target_assignments = _load_assignments(connection, [target])
        moved = [assignment._replace(user_id=target) for assignment in source_assignments]
        _replace_assignments(
            connection,
            [*source_assignments, *target_assignments],
            _keep_earliest([*target_assignments, *moved]),
        )
        recompute_metrics(connection, [target])


def erase_assignments(connection: Connection, user_id: str) -> None:
    """Delete the assignments of `user_id`, and subtract them from the totals."""
    _replace_assignments(connection, _load_assignments(connection, [user_id]), [])


def delete_expired(store: Store, cutoff: int) -> None:
    """Delete assignments from before `cutoff`. A stopped experiment keeps its totals."""
    with store.read() as connection:
        affected = [
            experiment
            for experiment in experiments.get_unfinalized(connection).values()
            if experiment.started_at < cutoff
        ]
    for experiment in affected:
        if experiment.stopped_at:
            _finalize_experiment(store, experiment)
        _delete_assignments(store, experiment.number, cutoff)


def delete_finalized(store: Store) -> None:
    """Delete the assignments of experiments that are deleted or past the finalization delay."""
    number: int | None = 0
    while True:
        with store.read() as connection:
            next_number = select(func.min(assignments.c.experiment)).where(
                assignments.c.experiment > number
            )
            if not (number := connection.scalar(next_number)):
                return
            experiment = experiments.get_unfinalized(connection).get(number)
        now = times.now()
        if experiment:
            if now - (experiment.stopped_at or now) <= FINALIZATION_DELAY_DAYS * times.DAY:
                continue
            _finalize_experiment(store, experiment)
        _delete_assignments(store, number, now)


def _finalize_experiment(store: Store, experiment: Experiment) -> None:
    with store.write() as connection:
        experiments.update_experiment(connection, experiment.number, is_final=True)


def _delete_assignments(store: Store, experiment: int, joined_before: int) -> None:
    is_expired = assignments.c.experiment == experiment, assignments.c.joined_at < joined_before
    expired = select(assignments.c.user_id).where(*is_expired).limit(_DELETE_BATCH_SIZE)
    while True:
        with store.read() as connection:
            if not (user_ids := connection.scalars(expired).all()):
                return
        with store.write() as connection:
            removed = [
                assignment
                for assignment in _load_assignments(connection, user_ids)
                if assignment.experiment == experiment
            ]
            _replace_assignments(connection, removed, [])


def _compute_metrics(
    assignment: Assignment,
    experiment: Experiment,
    events_by_item: list[list[conversions.ConversionEvent]],
) -> Assignment:
    def is_before_stop(event: conversions.ConversionEvent) -> bool:
        return event.timestamp <= (experiment.stopped_at or event.timestamp)

    clicks, sale_revenues = 0, []
    for events in events_by_item:
        click_events = [
            event
            for event in events
            if event.experiment == experiment.number and is_before_stop(event)
        ]
        clicks += len(conversions.deduplicate_clicks(click_events))
        sale_revenues += [
            sale.revenue
            for sale in conversions.compute_net_sales(events)
            if conversions.get_timestamp_upper_bound(sale.purchase.timestamp)
            >= assignment.joined_at
            and is_before_stop(sale.purchase)
        ]
    revenue = float(min(sum(sale_revenues), _MAX_REVENUE))
    return assignment._replace(clicks=clicks, purchases=len(sale_revenues), revenue=revenue)


def _load_assignments(connection: Connection, user_ids: Collection[str]) -> list[Assignment]:
    rows = _SELECT_BY_USERS.fetch_json(connection, list(set(user_ids))) if user_ids else []
    return [Assignment(*row) for row in rows]


def _keep_earliest(candidates: Iterable[Assignment]) -> list[Assignment]:
    latest_first = sorted(candidates, key=lambda assignment: -assignment.joined_at)
    return list({assignment[:2]: assignment for assignment in latest_first}.values())


def _replace_assignments(
    connection: Connection, before: Iterable[Assignment], after: Iterable[Assignment]
) -> None:
    """Replace `before` with `after`. All changes use this, so the totals equal the rows' sums."""
    old, new = set(before), set(after)
    old, new = old - new, new - old
    if not (old or new):
        return
    for number in {assignment.experiment for assignment in old}:
        user_ids = [assignment.user_id for assignment in old if assignment.experiment == number]
        _DELETE.execute_with_list(connection, user_ids, experiment=number)
    if new:
        get_dialect(connection).insert_rows(connection, f"members ({_COLUMNS})", sorted(new))
    deltas: Mapping[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for sign, changed in ((-1, old), (1, new)):
        for assignment in changed:
            delta = deltas[assignment.experiment, assignment.variant]
            delta["users"] += sign
            if assignment.clicks:
                delta.update(clicks=sign * assignment.clicks, clickers=sign)
            if assignment.purchases:
                revenue = int(assignment.revenue)
                delta.update(purchases=sign * assignment.purchases, buyers=sign)
                delta.update(revenue=sign * revenue, revenue_squared=sign * revenue**2)
    experiments.add_totals(connection, deltas)


def _floor_to_second(timestamp: int) -> int:
    return timestamp - timestamp % times.SECOND
