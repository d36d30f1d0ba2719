import json
from operator import attrgetter

from pgcn.files.events import read_events, to_events
from pgcn.files.importing import import_events, import_items, import_users
from pgcn.files.reading import Source
from pgcn.files.rows import ImportReport
from pgcn.store import catalog, user_attributes
from pgcn.store.events import event_log


def import_file(
    store, path, items=False, report=None, dry_run=False, earlier=None, users=False, **options
):
    report, source = report or ImportReport(), Source(path, **options)
    if items:
        import_items(store, source, report, dry_run)
    elif users:
        import_users(store, source, report, dry_run)
    else:
        import_events(store, source, report, dry_run, earlier)
    return report


def get_counts(report):
    return report.accepted, report.duplicates


def get_stored_events(store, *fields):
    all_events = [event for page in event_log.iterate_pages(store) for event in page]
    return (
        [tuple(getattr(event, field) for field in fields) for event in all_events]
        if fields
        else all_events
    )


def get_stored_items(store):
    with store.read() as connection:
        return catalog.list_items_after(connection, "", 100_000)


def get_stored_users(store):
    with store.read() as connection:
        rows = user_attributes.list_attributes_after(connection, "", 100_000)
    return {user_id: json.loads(text) for user_id, text in rows}


def read_fields(path, *fields, **options):
    """Return these fields of the file's events, without a store."""
    all_events = [
        event for batch in read_events(Source(path, **options)) for event in to_events(batch)
    ]
    return list(map(attrgetter(*fields), all_events))
