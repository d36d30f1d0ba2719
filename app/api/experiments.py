"""Routes for experiments."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Body
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from pgcn.analytics.experiment_results import ExperimentResult, analyze_experiment
from pgcn.api.openapi import Responses
from pgcn.api.schemas import PathId
from pgcn.api.service import CurrentService, Service
from pgcn.errors import Conflict, UserError
from pgcn.model.ranking.requests import ItemList
from pgcn.options import SavedOptions
from pgcn.store.analytics import experiments
from pgcn.store.analytics.experiments import Experiment, Metric
from pgcn.validation import Id, TruncateFields, build_validation_error

router = APIRouter(tags=["experiments"])

MAX_VARIANTS = 10

ListKind = Literal[
    "recommendations", "buy-again", "recently-viewed", "similar", "bought-together", "popular"
]

_NOT_FOUND_RESPONSES: Responses = {404: {"description": "There is no such experiment."}}
_EXAMPLE = {
    "placement": "home",
    "variants": [{"name": "control", "options": {"strategy": "popular"}}, {"name": "model"}],
}


class Variant(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Id
    weight: float = Field(1, ge=1e-6, le=1e9, description="Its share, relative to the others.")
    options: Annotated[SavedOptions, TruncateFields] = Field(
        default_factory=SavedOptions, description="They override the placement's options."
    )
    holdout: bool = Field(False, description="No items: the shop shows its own selection.")

    @model_validator(mode="after")
    def _reject_holdout_options(self) -> Self:
        if self.holdout and self.options.model_fields_set:
            raise build_validation_error(
                "a holdout variant returns no list, so it cannot have `options`"
            )
        return self


def _validate_unique_names(variants: list[Variant]) -> list[Variant]:
    if len({variant.name for variant in variants}) < len(variants):
        raise build_validation_error("variant names must be unique")
    return variants


class ExperimentConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    placement: Id
    variants: Annotated[
        list[Annotated[Variant, TruncateFields]],
        Field(min_length=2, max_length=MAX_VARIANTS, fail_fast=True),
        AfterValidator(_validate_unique_names),
    ] = Field(description="The first is the control.")
    metric: Metric = Field("conversion", description="What decides the winner.")


class Experiments(BaseModel):
    experiments: list[ExperimentResult]


class VariantPreview(BaseModel):
    name: str
    options: dict[str, Any] = Field(description="All that it serves now, with the placement's.")
    item_list: ItemList | None = Field(description="Null for a holdout.")


class ExperimentPreview(BaseModel):
    variants: list[VariantPreview]


@router.get("/experiments")
def list_experiments(service: CurrentService) -> Experiments:
    """Newest first."""
    service.serving_log.refresh_totals()
    with service.store.read() as connection:
        return Experiments(
            experiments=list(map(analyze_experiment, experiments.list_experiments(connection)))
        )


@router.put(
    "/experiments/{name}",
    responses={
        404: {"description": "There is no such placement."},
        409: {"description": "The name is taken, or the placement has a running experiment."},
    },
)
def start_experiment(
    service: CurrentService,
    name: PathId,
    config: Annotated[ExperimentConfig, TruncateFields, Body(examples=[_EXAMPLE])],
) -> ExperimentResult:
    """Divide a placement's users among variants. Once started, it cannot be edited."""
    for index, variant in enumerate(config.variants):
        service.validate_saved_options(
            variant.options, location_prefix=("variants", index, "options")
        )
    variants = [
        experiments.VariantConfig(
            variant.name, variant.weight, variant.options.dump_set_options(), variant.holdout
        )
        for variant in config.variants
    ]
    with service.placement_cache.begin_edit() as connection:
        experiments.start_experiment(connection, name, config.placement, variants, config.metric)
        base_options = experiments.get_experiment(connection, name).base_options
        experiments.require_distinct_variants(variants, base_options)
    return get_experiment(service, name)


@router.get("/experiments/{name}", responses=_NOT_FOUND_RESPONSES)
def get_experiment(service: CurrentService, name: PathId) -> ExperimentResult:
    """Each variant's metrics and lifts, and the winner if there is one. Read it at any time."""
    service.serving_log.refresh_totals()
    with service.store.read() as connection:
        return analyze_experiment(experiments.get_experiment(connection, name))


@router.get(
    "/experiments/{name}/preview",
    responses=_NOT_FOUND_RESPONSES | {409: {"description": "A variant's options exceed a limit."}},
)
def preview_experiment(
    service: CurrentService,
    name: PathId,
    kind: ListKind = "recommendations",
    user_id: Id | None = None,
    item_id: Id | None = None,
) -> ExperimentPreview:
    """The list of each variant. Nothing is logged, and the user does not join the experiment."""
    if not item_id and kind in ("similar", "bought-together"):
        raise UserError(f"item_id: is required with kind={kind}")
    with service.store.read() as connection:
        experiment = experiments.get_experiment(connection, name)
    subject = build_subject(kind, user_id or "", item_id or "")
    return ExperimentPreview(variants=preview_variants(service, experiment, subject))


def build_subject(kind: ListKind, user_id: str, item_id: str) -> dict[str, Any]:
    """Return the request fields that select the list `kind`."""
    subjects: dict[ListKind, dict[str, Any]] = {
        "recommendations": {"user_id": user_id},
        "buy-again": {"user_id": user_id, "buy_again": True},
        "recently-viewed": {"user_id": user_id, "recently_viewed": True},
        "similar": {"similar_to": item_id},
        "bought-together": {"basket": [item_id]},
    }
    return subjects.get(kind, {})


def preview_variants(
    service: Service, experiment: Experiment, subject: dict[str, Any]
) -> list[VariantPreview]:
    """Rank the list of each variant for `subject`, without logging it."""
    previews = []
    for variant in experiment.variants:
        options, item_list = experiment.resolve_options(variant), None
        if not variant.holdout:
            request = SavedOptions.model_validate(options).build_request(**subject)
            [item_list] = service.recommender.ranker.rank([request])
        previews.append(VariantPreview(name=variant.name, options=options, item_list=item_list))
    return previews


@router.post("/experiments/{name}/stop", responses=_NOT_FOUND_RESPONSES)
def stop_experiment(service: CurrentService, name: PathId) -> ExperimentResult:
    """Everyone gets the placement's own options again."""
    with service.placement_cache.begin_edit() as connection:
        experiments.stop_experiment(connection, name)
    return get_experiment(service, name)


@router.post(
    "/experiments/{name}/adopt",
    responses=_NOT_FOUND_RESPONSES
    | {409: {"description": "There is no winner, or it cannot be adopted."}},
)
def adopt_variant(
    service: CurrentService, name: PathId, variant: Id | None = None
) -> ExperimentResult:
    """Stop the experiment, and save a variant's options in the placement: the winner's, unless
    another is named. `dropped` lists the pins and boosts that this removes."""
    if not (variant := variant or get_experiment(service, name).winner):
        raise Conflict(f"experiment {name!r} has no winner: name a variant to adopt")
    with service.placement_cache.begin_edit() as connection:
        experiments.adopt_variant(connection, name, variant)
    return get_experiment(service, name)


@router.delete(
    "/experiments/{name}",
    status_code=204,
    responses=_NOT_FOUND_RESPONSES | {409: {"description": "It is running."}},
)
def delete_experiment(service: CurrentService, name: PathId) -> None:
    """Delete a stopped experiment and its result."""
    with service.store.write() as connection:
        experiments.delete_experiment(connection, name)
