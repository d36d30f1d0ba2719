"""The values of `user.NAME` and `context.NAME` in a request's filter and boosts."""

from collections import defaultdict
from collections.abc import Sequence

from pgcn.model.data.contexts import USER_PREFIX
from pgcn.model.ranking.data_source import DataSource
from pgcn.model.ranking.requests import RecommendationRequest


def bind_user_attributes(
    request: RecommendationRequest, user_ids: Sequence[str], data_source: DataSource
) -> list[tuple[RecommendationRequest, list[int]]]:
    """Split a batch, since the pipeline evaluates the rules once for all of its users.

    Returns:
        For each distinct combination of the attributes that the rules name: `request` with those
        `user_attributes`, and the indices of the `user_ids` that have them.
    """
    names = [
        name.removeprefix(USER_PREFIX)
        for rule in (request.filter, *(parsed for parsed, _ in request.boost))
        for name in (rule.variables if rule else ())
        if name.startswith(USER_PREFIX)
    ]
    if not names:
        return [(request, list(range(len(user_ids))))]
    attributes = [
        {name: stored[name] for name in names if name in stored}
        for stored in data_source.read_user_attributes(user_ids)
    ]
    groups: dict[str, list[int]] = defaultdict(list)
    for index, values in enumerate(attributes):
        groups[repr(values)].append(index)  # True == 1 in Python, but not in a filter.
    return [
        (request._replace(user_attributes=attributes[indices[0]]), indices)
        for indices in groups.values()
    ]
