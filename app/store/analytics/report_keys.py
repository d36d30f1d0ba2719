"""The keys under which placements' lists and totals are stored.

A placement's key is its name, until that name has been deleted. A placement that reuses the name
gets a new key, so the deleted one keeps its totals, and any late clicks on its lists.
"""

from typing import NamedTuple

from sqlalchemy import Column, ColumnElement, Connection, select

from pgcn.store.query import Query
from pgcn.store.schema import placement_deletions

_SEPARATOR = "\x1f"
_COUNT_DELETION = Query("""
    INSERT INTO placement_deletions VALUES (:name, 1)
    ON CONFLICT (name) DO UPDATE SET deletions = placement_deletions.deletions + 1
""")


class ReportScope(NamedTuple):
    """The rows that a report covers."""

    days: range  # day numbers since 1970
    report_key: str | None = None  # None for all placements

    def build_conditions(self, day: Column[int]) -> list[ColumnElement[bool]]:
        """Return the conditions on the table of the column `day`."""
        conditions = [day >= self.days.start, day < self.days.stop]
        if self.report_key:
            conditions.append(day.table.c.placement == self.report_key)
        return conditions


def retire_report_key(connection: Connection, name: str) -> None:
    """Give the next placement named `name` a new key."""
    _COUNT_DELETION.execute(connection, name=name)


def get_report_keys(connection: Connection) -> dict[str, str]:
    """Return the current key of each name that has been deleted. Any other name is its own key."""
    rows = connection.execute(select(placement_deletions))
    return {name: f"{name}{_SEPARATOR}{deletions}" for name, deletions in rows}


def get_placement_name(report_key: str) -> str:
    """Return the name of the placement that has or had `report_key`."""
    return report_key.partition(_SEPARATOR)[0]
