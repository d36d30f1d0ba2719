"""The Placements pages: all of them, and the editor of one."""

from contextlib import suppress
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError
from sqlalchemy import Connection

from pgcn.api.service import CurrentService
from pgcn.dashboard import placement_preview
from pgcn.dashboard.analytics import load_placement_analytics
from pgcn.dashboard.cards import load_cards, load_titles
from pgcn.dashboard.pickers import list_attribute_choices
from pgcn.dashboard.placement_form import NEW_PLACEMENT_OPTIONS, PlacementForm
from pgcn.dashboard.placement_preview import PreviewQuery
from pgcn.dashboard.placement_warnings import find_warnings
from pgcn.dashboard.rendering import build_url, render_page
from pgcn.errors import UserError
from pgcn.store.analytics import experiments, placement_revisions, placements
from pgcn.validation import Id

router = APIRouter(prefix="/dashboard", include_in_schema=False)

PlacementName = Annotated[Id, Query()]


class PlacementStatus(NamedTuple):
    problems: list[str]
    is_empty: bool


@router.get("/placements")
def show_placements(request: Request, service: CurrentService) -> Response:
    with service.store.read() as connection:
        saved = placements.list_placements(connection)
        running = {record.placement: record.name for record in experiments.list_running(connection)}
    titles = load_titles(service.store, *(record.options for record in saved))
    item_store = service.recommender.ranker.item_store
    samples, statuses = placement_preview.load_samples(service), {}
    for record in saved:
        options, errors = PlacementForm.from_options(record.options).validate(item_store.attributes)
        warnings = find_warnings(options, item_store, titles) if options else []
        statuses[record.name] = PlacementStatus(
            [*errors.values(), *(each.text for each in warnings if each.option not in errors)],
            is_empty=not options or placement_preview.is_list_empty(service, options, samples),
        )
    return render_page(
        request, "placements.html", placements=saved, running=running, statuses=statuses
    )


@router.get("/placement")
def show_placement(
    request: Request,
    service: CurrentService,
    name: PlacementName,
    preview_query: Annotated[PreviewQuery, Depends()],
    etag: str | None = None,
    merge: bool = False,
) -> Response:
    """Render the editor. Form fields in the query string replace the saved options.

    Args:
        etag: The tag of the saved options that the form started from. Empty for a new placement.
        merge: Apply the form's edits to the options that are saved now.
    """
    with service.store.read() as connection:
        saved = placements.find_placement(connection, name)
        revisions = placement_revisions.list_revisions(connection, name)
        base_options = placement_revisions.find_options(connection, name, etag) if etag else None
    if not saved and name != placements.normalize_name(name):
        return RedirectResponse(build_url("placement", name=placements.normalize_name(name)))

    form = saved_form = PlacementForm.from_options(
        saved.options if saved else NEW_PLACEMENT_OPTIONS
    )
    if "filter" in request.query_params:
        form = saved_form.apply_query(request.query_params)
    base_form = PlacementForm.from_options(base_options or {})
    if merge and saved:
        form = form.rebase(base_form, saved_form)
    saved_etag = saved.etag if saved else ""
    if merge or etag is None:
        etag = saved_etag

    item_store = service.recommender.ranker.item_store
    options, errors = form.validate(item_store.attributes)
    draft_options = options.dump_set_options() if options else {}
    normalized_form = PlacementForm.from_options(draft_options) if options else None
    titles = load_titles(service.store, draft_options, *(each.options for each in revisions))
    preview_query = placement_preview.apply_defaults(
        preview_query, options, placement_preview.load_samples(service)
    )
    preview = None
    if options:
        with suppress(ValidationError):
            preview = placement_preview.build_preview(service, options, preview_query)
    named_ids = (row[0] for option in ("pin", "exclude") for row in form.rows[option])
    return render_page(
        request,
        "placement.html",
        has_remote_images=True,
        name=name,
        etag=etag,
        saved=saved,
        base_options=base_options,
        is_stale=etag != saved_etag,
        is_saved=bool(saved) and normalized_form == saved_form,
        is_edited=normalized_form != base_form,
        form=form,
        errors=errors,
        warnings=find_warnings(options, item_store, titles) if options else [],
        row_cards=load_cards(service.store, (each for each in named_ids if "\0" not in each)),
        attribute_choices=list_attribute_choices(item_store.attributes),
        preview_query=preview_query,
        preview=preview,
        eligible_count=item_store.listable.size,
        revisions=revisions,
        titles=titles,
        analytics=saved and load_placement_analytics(service, name),
    )


@router.post("/placement")
def save_placement(
    request: Request, service: CurrentService, name: PlacementName, etag: str | None = None
) -> dict[str, str]:
    """Save the form in the query string, and return the new `etag`."""
    service.recommender.refresh()
    with service.placement_cache.begin_edit() as connection:
        _check_etag(connection, name, etag)
        saved = placements.find_placement(connection, name)
        form = PlacementForm.from_options(saved.options if saved else {})
        options, errors = form.apply_query(request.query_params).validate(
            service.recommender.ranker.item_store.attributes
        )
        if errors or not options:
            raise UserError("nothing was saved: correct the marked errors first")
        record = placements.upsert_placement(connection, name, options.dump_set_options())
    return {"etag": record.etag}


@router.delete("/placement", status_code=204)
def delete_placement(service: CurrentService, name: PlacementName, etag: str | None = None) -> None:
    with service.placement_cache.begin_edit() as connection:
        _check_etag(connection, name, etag)
        placements.delete_placement(connection, name)


@router.post("/placement/restore", status_code=204)
def restore_placement(
    service: CurrentService, name: PlacementName, revision: int, etag: str | None = None
) -> None:
    with service.placement_cache.begin_edit() as connection:
        _check_etag(connection, name, etag)
        placements.restore_revision(connection, name, revision)


@router.post("/placement/copy", status_code=204)
def copy_placement(
    service: CurrentService, name: PlacementName, to: PlacementName, revision: int
) -> None:
    with service.placement_cache.begin_edit() as connection:
        placements.copy_placement(connection, name, to, revision)


def _check_etag(connection: Connection, name: str, etag: str | None) -> None:
    if etag:
        placements.require_etag(connection, name, [etag])
    elif etag is not None:
        placements.require_absent(connection, name)
