"""Every setting, read from PGCN_* variables or a .env file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from pgcn.errors import UserError
from pgcn.model.errors import BadSetting
from pgcn.model.recipes import SETTINGS, build_config
from pgcn.model.recipes.config import RecipeConfig


def _split_names(names: str | list[str]) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names
    return [name for part in parts if (name := part.strip(' []"').lower())]


Names = Annotated[list[str], NoDecode, BeforeValidator(_split_names)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="PGCN_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
    )

    database_url: SecretStr = SecretStr("sqlite:///pgcn.db")
    retention_days: int | None = Field(None, ge=1, le=100_000)
    cache_dir: Path | None = None
    log_format: Literal["plain", "json"] = "plain"
    currency: str | None = None

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    workers: int = Field(1, ge=1)
    seen_types: Names = Field(default_factory=list)
    segment_item_field: Literal["product_id", "sku"] = "product_id"

    api_key: SecretStr | None = None
    admin_key: SecretStr | None = None
    metrics_key: SecretStr | None = None
    allowed_hosts: Names = Field(default_factory=list)
    allow_unauthenticated: bool = False

    # The recipe validates these, and rejects any that it does not use.
    recipe: str = "live"
    event_weights: dict[str, float] = Field(default_factory=dict)
    max_rating: int | None = None
    seed: int | None = None
    device: str = "auto"
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    neighbours: int | None = None
    graphs: str | None = None
    layers: int | None = None
    filter_size: int | None = None
    subsequence_length: int | None = None
    l2: float | None = None

    train_interval: float = Field(600, gt=0, le=1e9)
    cold_interval: float = Field(24 * 3600, ge=0, le=1e9)
    training_window_days: int | None = Field(None, ge=1)
    keep_models: int = Field(5, ge=2)
    export_dir: Path | None = None

    @field_validator("metrics_key")
    @classmethod
    def _require_distinct_key(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if key and key in (info.data.get("api_key"), info.data.get("admin_key")):
            raise PydanticCustomError("invalid", "must differ from PGCN_API_KEY and PGCN_ADMIN_KEY")
        return key

    @field_validator("currency")
    @classmethod
    def _normalize_currency(cls, code: str | None) -> str | None:
        if code and not re.fullmatch("[A-Za-z]{3}", code):
            raise PydanticCustomError("invalid", "must be a three-letter code, such as EUR")
        return code and code.upper()

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        # Kubernetes and Docker's links set PGCN_PORT=tcp://… to locate a service named pgcn.
        environment = sources["env_settings"]
        environment.env_vars = {
            name: value
            for name, value in environment.env_vars.items()
            if not (value or "").startswith(("tcp://", "udp://", "sctp://"))
        }
        return sources["init_settings"], environment, sources["dotenv_settings"]

    def build_training_config(self) -> RecipeConfig:
        """Build the recipe's configuration from the training settings."""
        return build_config(**self.model_dump(include=SETTINGS, exclude_none=True))


def load_settings(**overrides: object) -> Settings:
    """Load the settings from the environment and `.env`.

    Args:
        **overrides: Values that take precedence. None is ignored.

    Raises:
        UserError: A setting is invalid.
    """
    set_overrides = {name: value for name, value in overrides.items() if value is not None}
    try:
        settings = Settings(**set_overrides)  # type: ignore[arg-type]
        settings.build_training_config()
        return settings
    except ValidationError as error:
        detail = error.errors()[0]
        name, reason = "".join(map(str, detail["loc"][:1])), detail["msg"]
    except BadSetting as error:
        name, reason = error.name, error.reason
    except UnicodeError:
        raise UserError(".env is not in UTF-8") from None
    except SettingsError as error:
        raise UserError(f"a PGCN_* setting is not valid JSON: {error}") from None
    source = f"--{name}" if name in set_overrides else f"PGCN_{name.upper()}"
    raise UserError(f"{source}: {reason}")
