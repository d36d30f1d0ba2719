"""The Experiments page, and the preview of an experiment's variants."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from pgcn.analytics.experiment_results import METRIC_NAMES, ExperimentResult, analyze_experiment
from pgcn.analytics.intervals import Lift
from pgcn.api.experiments import ListKind, build_subject, preview_variants
from pgcn.api.service import CurrentService, Service
from pgcn.dashboard import wording
from pgcn.dashboard.cards import get_popular_ids, iterate_item_ids, load_cards, load_titles
from pgcn.dashboard.explorer import SearchText
from pgcn.dashboard.rendering import render_page
from pgcn.errors import Conflict, NotFound, UserError
from pgcn.options import SavedOptions
from pgcn.store import lookups
from pgcn.store.analytics import experiments, placements
from pgcn.store.analytics.experiments import Experiment, Metric, VariantConfig
from pgcn.store.analytics.variant_options import Options
from pgcn.validation import Id

router = APIRouter(prefix="/dashboard", include_in_schema=False)

_MAX_SCALE = 2.0
_MAX_SUGGESTIONS = 12
_COPY_PREFIX = "like "
_PRESET_VARIANTS = {
    variant.name: variant
    for variant in (
        VariantConfig("current", 1, {}),
        VariantConfig("best sellers", 1, {"strategy": "popular"}),
        VariantConfig("own shelf", 1, {}, holdout=True),
    )
}


class _PreviewQuery(BaseModel):
    kind: ListKind = "recommendations"
    user: SearchText = ""
    item: SearchText = ""


class _ExperimentQuery(_PreviewQuery):
    name: Id


class _DraftQuery(_PreviewQuery):
    """The fields of the start form. A variant is a preset's name, or `like PLACEMENT`."""

    placement: str = ""
    control: str = "best sellers"
    challenger: str = "current"


class _StartQuery(_DraftQuery):
    experiment: Id
    metric: Metric
    share: int = Field(ge=1, le=99)
    etag: list[str] = []  # of each placement, as it was previewed


@router.get("/experiments")
def show_experiments(
    request: Request, service: CurrentService, query: Annotated[_DraftQuery, Query()]
) -> Response:
    with service.store.read() as connection:
        stored = experiments.list_experiments(connection)
        records = placements.list_placements(connection)
    saved = {record.name: record.options for record in records}
    if query.placement not in saved:
        busy = {experiment.placement for experiment in stored if not experiment.stopped_at}
        query.placement = min(saved, key=lambda name: name in busy, default="")
    preview = None
    with suppress(NotFound):  # There is no placement, or a copied one was deleted.
        preview = _load_preview(service, _build_draft(query, saved), query)
    titles = load_titles(
        service.store,
        *(variant.options for experiment in stored for variant in experiment.variants),
        *(experiment.placement_options or {} for experiment in stored),
    )
    return render_page(
        request,
        "experiments.html",
        results=[
            (result, _describe_adoption(experiment, result.winner, titles))
            for experiment in sorted(stored, key=lambda experiment: bool(experiment.stopped_at))
            for result in [analyze_experiment(experiment)]
        ],
        etags={record.name: record.etag for record in records},
        query=query,
        preview=preview,
        metrics=METRIC_NAMES,
        currency=service.settings.currency,
        describe_options=lambda options: wording.describe_options(options, titles),
        scale_lift=_scale_lift,
    )


@router.post("/experiments", status_code=204)
def start_experiment(service: CurrentService, query: Annotated[_StartQuery, Query()]) -> None:
    if query.experiment in (".", ".."):  # A browser removes these from the path of Stop and Adopt.
        raise UserError(f"an experiment cannot be named “{query.experiment}”")
    with service.placement_cache.begin_edit() as connection:
        records = {record.name: record for record in placements.list_placements(connection)}
        draft = _build_draft(query, {name: record.options for name, record in records.items()})
        for name in (query.placement, *_list_copied_placements(query)):
            if records[name].etag not in query.etag:
                raise Conflict(
                    f"“{name}” has just been changed: check the preview, and start again"
                )
        variants = [
            variant._replace(weight=weight)
            for variant, weight in zip(
                draft.variants, (100 - query.share, query.share), strict=True
            )
        ]
        experiments.require_distinct_variants(variants, draft.base_options)
        experiments.start_experiment(
            connection, query.experiment, query.placement, variants, query.metric
        )


@router.get("/experiment")
def show_experiment_preview(
    request: Request, service: CurrentService, query: Annotated[_ExperimentQuery, Query()]
) -> Response:
    with service.store.read() as connection:
        experiment = experiments.get_experiment(connection, query.name)
    preview = _load_preview(service, experiment, query)
    return render_page(request, "experiment.html", experiment=experiment, preview=preview)


def _list_copied_placements(query: _DraftQuery) -> list[str]:
    choices = (query.control, query.challenger)
    return [name.removeprefix(_COPY_PREFIX) for name in choices if name not in _PRESET_VARIANTS]


def _build_draft(query: _DraftQuery, saved: Mapping[str, Options]) -> Experiment:
    """Return the unsaved experiment of `query`. Raises `NotFound` for an unknown placement."""
    for name in (query.placement, *_list_copied_placements(query)):
        if name not in saved:
            raise placements.build_not_found_error(name)
    base = saved[query.placement]
    variants = [
        _PRESET_VARIANTS.get(name)
        or VariantConfig(name, 1, _build_overrides(base, saved[name.removeprefix(_COPY_PREFIX)]))
        for name in (query.control, query.challenger)
    ]
    draft = Experiment(
        0, "", query.placement, "conversion", variants, 0, None, None, False, False, []
    )
    return draft._replace(base_options=base, placement_options=base)


def _build_overrides(base: Options, target: Options) -> dict[str, Any]:
    """Return only the options that differ, so that edits of the others reach the variant."""
    before, after = (
        SavedOptions.model_validate(side).model_dump(mode="json") for side in (base, target)
    )
    return {name: value for name, value in after.items() if value != before[name]}


def _load_preview(service: Service, experiment: Experiment, query: _PreviewQuery) -> dict[str, Any]:
    with service.store.read() as connection:
        user_ids = lookups.find_users(connection, "", _MAX_SUGGESTIONS)
    item_ids = get_popular_ids(service.recommender.ranker, _MAX_SUGGESTIONS)
    user, item = query.user or next(iter(user_ids), ""), query.item or next(iter(item_ids), "")
    variants = preview_variants(service, experiment, build_subject(query.kind, user, item))
    base = experiment.placement_options or {}
    titles = load_titles(service.store, base, *(variant.options for variant in variants))
    listed = [id for each in variants if each.item_list for id in iterate_item_ids(each.item_list)]
    return {
        "kind": query.kind,
        "user": user,
        "item": item,
        "user_ids": user_ids,
        "item_ids": item_ids,
        "variants": [
            (variant, wording.describe_changes(base, variant.options, titles))
            for variant in variants
        ],
        "cards": load_cards(service.store, filter(None, [*listed, *item_ids, item])),
    }


def _describe_adoption(
    experiment: Experiment, winner: str | None, titles: Mapping[str, str]
) -> list[wording.OptionChange] | None:
    """Return how adopting `winner` changes the placement, or None if it cannot be adopted."""
    current = experiment.placement_options
    for variant in experiment.variants:
        if variant.name == winner and not (
            variant.holdout or experiment.adopted or current is None
        ):
            with suppress(Conflict):
                return wording.describe_changes(
                    current, experiment.resolve_options(variant), titles
                )
    return None


def _scale_lift(lift: Lift, result: ExperimentResult) -> list[float]:
    """Return the low, estimate and high of `lift` in [-1, 1], on one scale for all of `result`."""
    lifts = [each for variant in result.variants for each in variant.lifts.values() if each]
    max_magnitude = max(abs(end) for each in lifts for end in _get_interval_points(each))
    scale = min(max_magnitude, _MAX_SCALE) or 1
    return [round(min(1, point / scale), 3) for point in _get_interval_points(lift)]


def _get_interval_points(lift: Lift) -> list[float]:
    return [
        _MAX_SCALE if point is None else point for point in (lift.low, lift.estimate, lift.high)
    ]
