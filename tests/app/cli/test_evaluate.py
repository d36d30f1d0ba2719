import json
import re

import pytest
from typer.testing import CliRunner

from pgcn.cli.main import cli
from pgcn.store import registry
from tests.shop import add_events, build_shop_events


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/pgcn.db"


@pytest.fixture
def run_evaluate(store, database_url, tmp_path, monkeypatch):
    add_events(store, build_shop_events())
    monkeypatch.chdir(tmp_path)
    settings = {"PGCN_DATABASE_URL": database_url, "PGCN_EPOCHS": "4", "COLUMNS": "80"}
    return lambda *options: CliRunner().invoke(
        cli, ["evaluate", "--recipe", "pgcn-c", *options], env=settings, catch_exceptions=False
    )


def test_json_has_top_level_metrics_and_no_model_is_published(run_evaluate, store):
    report = json.loads(run_evaluate("--json", "--negatives", "40", "-k", "3").stdout)
    model_metrics, popular = (report["methods"][name]["unseen"] for name in ("pgcn-c", "popular"))
    assert (report["hr@10"], report["ndcg@10"]) == (
        model_metrics["hr@10"],
        model_metrics["ndcg@10"],
    )
    assert report["hr@10"] > max(report["hr@3"], popular["hr@10"])
    assert report["coverage"] is None
    assert popular["hr@10_difference"] == pytest.approx(report["hr@10"] - popular["hr@10"])
    with store.read() as connection:
        assert registry.list_runs(connection) == []


def test_table_fits_80_columns_without_truncation(run_evaluate):
    text = run_evaluate("--split", "time").stdout
    for expected in ("pgcn-c, frozen", "popular", "following", "NDCG@20", "coverage", "±"):
        assert expected in text
    assert "…" not in text
    assert re.search(r"Δ NDCG@10( +[+-]0\.\d{4} ±0\.\d{4}){3} *\n", text), text


@pytest.mark.parametrize("options", [("--split", "random"), ("--negatives", "0"), ("-k", "0")])
def test_invalid_option_is_reported(run_evaluate, options):
    result = run_evaluate(*options)
    assert result.exit_code == 2
    assert options[0] in result.stderr
