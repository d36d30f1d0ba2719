"""Each user's highest rating, from which the store's rating scale is inferred."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from sqlalchemy import Connection, select

from pgcn.model.data.dataset import encode_values
from pgcn.model.data.event_types import infer_max_rating
from pgcn.model.features.count_entries import compute_max_grades, compute_ratings, grade_ratings
from pgcn.store.dialects import get_dialect
from pgcn.store.events.count_inputs import CountInputs
from pgcn.store.histories import RATING_TYPES, VALUE
from pgcn.store.query import Query
from pgcn.store.schema import rater_counts

_HIGHEST_RATINGS = Query(f"""
    SELECT CAST({{collect}}({{array}}(given.value, (
        SELECT max({VALUE}) FROM events AS e
        WHERE user_id = given.value AND e.type IN {RATING_TYPES} AND e.id + 0 <= :through
    ))) AS TEXT)
    FROM {{texts}} AS given
""")
_STORED_GRADES = Query("""
    SELECT CAST({collect}({array}(user_id, max_grade)) AS TEXT)
    FROM {texts} AS given CROSS JOIN raters WHERE user_id = given.value
""")
_DELETE = Query("DELETE FROM raters WHERE user_id IN (SELECT value FROM {texts} AS given)")
_ADD_TO_COUNTS = Query("""
    INSERT INTO rater_counts (max_grade, users)
    SELECT CAST({field[0]} AS INTEGER), CAST({field[1]} AS BIGINT) FROM {tuples} AS given WHERE true
    ON CONFLICT (max_grade) DO UPDATE SET users = rater_counts.users + excluded.users
""")


def find_max_grades(inputs: CountInputs) -> dict[str, int]:
    """Return the grade of the highest rating in `inputs`, for each user who has one."""
    grades = compute_max_grades(inputs.events)
    return {inputs.user_ids[user]: int(grades[user]) for user in np.flatnonzero(grades).tolist()}


def raise_max_grades(connection: Connection, grades: Mapping[str, int]) -> None:
    """Store each of `grades` that is above its user's stored grade."""
    if grades:
        stored = dict(_STORED_GRADES.fetch_json(connection, list(grades)))
        raised = {user: grade for user, grade in grades.items() if grade > stored.get(user, 0)}
        _replace_grades(connection, {user: stored[user] for user in raised.keys() & stored}, raised)


def recompute_max_grades(connection: Connection, user_ids: Sequence[str], through: int) -> None:
    """Replace the grades of `user_ids` by those of their events with ids up to `through`."""
    if user_ids:
        stored = dict(_STORED_GRADES.fetch_json(connection, user_ids))
        highest = _HIGHEST_RATINGS.fetch_json(connection, user_ids, through=through)
        grades = grade_ratings(encode_values([rating for _, rating in highest])).tolist()
        by_user = {user: grade for (user, _), grade in zip(highest, grades, strict=True) if grade}
        _replace_grades(connection, stored, by_user)


def get_max_rating(connection: Connection) -> float:
    """Infer the maximum of the rating scale from the aggregated ratings."""
    rows = connection.execute(select(rater_counts.c.max_grade, rater_counts.c.users)).all()
    grades, user_counts = np.array(rows, np.int64).reshape(-1, 2).T
    return infer_max_rating(compute_ratings(grades), user_counts)


def _replace_grades(connection: Connection, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    increments = Counter(new.values())
    increments.subtract(old.values())
    _ADD_TO_COUNTS.execute_with_list(connection, list(increments.items()))
    _DELETE.execute_with_list(connection, list(old))
    if new:
        rows = sorted(new.items())
        get_dialect(connection).insert_rows(connection, "raters (user_id, max_grade)", rows)
