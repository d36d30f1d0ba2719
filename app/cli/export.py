"""`pgcn export`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from typer import Argument, Option

from pgcn.cli.common import open_store
from pgcn.errors import UserError
from pgcn.options import COMMA_SEPARATED, SavedOptions, split_commas
from pgcn.processes import reduce_gc_frequency
from pgcn.progress import show_progress
from pgcn.serving.ranker import StoreRanker
from pgcn.serving.recommender import Recommender
from pgcn.settings import load_settings
from pgcn.store.analytics import placements
from pgcn.store.database import Store
from pgcn.store.state import StoreState, read_state

export = typer.Typer(
    help="Write vectors, events, items, users or recommendations.",
    no_args_is_help=True,
    callback=reduce_gc_frequency,
)

OutputPath = Annotated[
    Path, Argument(dir_okay=False, help="Ends in .csv, .tsv, .jsonl or .parquet; .gz may follow.")
]


@export.command()
def events(file: OutputPath) -> None:
    """Write the event log, as `pgcn import` reads it back."""
    from pgcn.files.exporting import export_events

    store = open_store(load_settings())
    with show_progress("Exporting", _read_store_state(store).events) as progress_bar:
        count = export_events(store, file, progress_bar.advance)
    print(f"Wrote {format_count(count, 'event')} to {file}")


@export.command()
def items(file: OutputPath) -> None:
    """Write the catalogue, as `pgcn import --items` reads it back."""
    from pgcn.files.exporting import export_items

    store = open_store(load_settings())
    with show_progress("Exporting", None):
        count = export_items(store, file)
    print(f"Wrote {format_count(count, 'item')} to {file}")


@export.command()
def users(file: OutputPath) -> None:
    """Write the users' attributes, as `pgcn import --users` reads them back."""
    from pgcn.files.exporting import export_users

    store = open_store(load_settings())
    with show_progress("Exporting", None):
        count = export_users(store, file)
    print(f"Wrote {format_count(count, 'user')} to {file}")


@export.command()
def recommendations(
    file: OutputPath,
    users: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="Only these: one id a line, or a table."),
    ] = None,
    placement: Annotated[str | None, Option(help="Saved options, to lay these over.")] = None,
    k: Annotated[
        int | None, Option("--k", "-k", min=1, max=10_000, help="Items for each user; 10 if unset.")
    ] = None,
    offset: Annotated[int | None, Option(help="How many items to skip.")] = None,
    buy_again: Annotated[bool, Option("--buy-again", help="Only own purchases.")] = False,
    category: Annotated[list[str] | None, Option(help="Only these; repeatable.")] = None,
    exclude: Annotated[list[str] | None, Option(help="An item to leave out; repeatable.")] = None,
    exclude_seen: Annotated[bool | None, Option("--exclude-seen/--include-seen")] = None,
    at: Annotated[str | None, Option(help="The moment that the lists are for.")] = None,
    filter_: Annotated[str | None, Option("--filter", help="Such as 'price < 20'.")] = None,
    boost: Annotated[str | None, Option(help="As JSON, with filter and factor.")] = None,
    max_per: Annotated[list[str] | None, Option(help="Such as family:1; repeatable.")] = None,
    pin: Annotated[str | None, Option(help="As JSON, with item_id and position.")] = None,
    fields: Annotated[list[str] | None, Option(help="An attribute to add; repeatable.")] = None,
    strategy: Annotated[str | None, Option(help="pgcn, popular or latest.")] = None,
    diversity: Annotated[float | None, Option(help="0 to 1: demote similar items.")] = None,
    novelty: Annotated[float | None, Option(help="0 to 1: demote what everybody gets.")] = None,
    rotation: Annotated[float | None, Option(help="0 to 1: demote ignored items.")] = None,
    explore: Annotated[int | None, Option(help="Positions for items with little exposure.")] = None,
    min_score: Annotated[float | None, Option(help="End each list below this score.")] = None,
    context: Annotated[str | None, Option(help="As a flat JSON object.")] = None,
) -> None:
    """Write each user's top items, as the API would give them now."""
    from pgcn.files.recommendations import ANY_USER, export_recommendations
    from pgcn.files.user_lists import read_user_ids

    option_values = {
        "offset": offset,
        "category": category,
        "exclude": exclude,
        "at": at,
        "exclude_seen": exclude_seen,
        "filter": filter_,
        "boost": boost,
        "pin": pin,
        "max_per": max_per,
        "fields": fields,
        "strategy": strategy,
        "diversity": diversity,
        "novelty": novelty,
        "rotation": rotation,
        "explore": explore,
        "min_score": min_score,
        "context": context,
    }
    settings = load_settings()
    store, user_ids = open_store(settings), read_user_ids(users) if users else None
    recommender = Recommender(store, settings, is_serving=False)
    recommender.catch_up()
    ranker = recommender.ranker
    subject = {"user_id": ANY_USER, "buy_again": buy_again}
    request = _parse_options(ranker, option_values, placement, subject).build_request(**subject)
    request = request._replace(k=k or request.k)
    total = _read_store_state(store).users if user_ids is None else len(user_ids)
    with show_progress("Exporting", total) as progress_bar:
        export_recommendations(ranker, file, request, user_ids, progress_bar.advance)
    version = ranker.model.version
    origin = (
        f"the recommendations of model {version}" if version else "popular items (no model yet)"
    )
    print(f"Wrote {origin} to {file}")


@export.command()
def vectors(directory: Path) -> None:
    """Write users.parquet and items.parquet: σ of their inner product is the served score."""
    from pgcn.files.vectors import export_vectors

    settings = load_settings()
    store = open_store(settings)
    with show_progress("Exporting", _read_store_state(store).users) as progress_bar:
        version = export_vectors(store, settings, directory, progress_bar.advance)
    print(f"Wrote the vectors of model {version} to {directory}")


def _parse_options(
    ranker: StoreRanker,
    option_values: dict[str, Any],
    placement: str | None,
    subject: dict[str, Any],
) -> SavedOptions:
    given = {name: value for name, value in option_values.items() if value is not None}
    for name in given.keys() & COMMA_SEPARATED:
        given[name] = [
            part for text in given[name] for part in split_commas(name, text, ranker.item_store)
        ]
    try:
        options = SavedOptions(**given)
        options.validate_controls(**subject)
        options.validate_attributes(ranker.item_store.attributes, has_item=False)
    except ValidationError as error:
        detail = error.errors()[0]
        option, *nested_path = map(str, detail["loc"])
        location = " ".join([f"--{option.replace('_', '-')}", *nested_path[-1:]])
        raise UserError(f"{location}: {detail['msg']}") from None
    if placement is None:
        return options
    with ranker.store.read() as connection:
        return options.with_defaults(placements.get_placement(connection, placement).options)


def _read_store_state(store: Store) -> StoreState:
    with store.read() as connection:
        return read_state(connection)


def format_count(number: int, noun: str) -> str:
    """Format `number` with `noun`, pluralized if necessary."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
