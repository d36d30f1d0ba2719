import numpy as np
import pytest

from benchmarks.quality_report import format_sections, summarize_results


def build_result(ndcg):
    """Each case has a user of its own, and both kinds of list have the same outcomes."""
    cases = {"user": list(range(len(ndcg))), "ndcg@10": list(ndcg)}
    figures = {"ndcg@10": np.mean(ndcg), "ndcg@10 margin": 0.025, "cases": cases}
    return {"new": figures, "all": figures}


def test_differences_are_paired_by_case():
    ndcg = np.linspace(0.1, 0.9, 1000)
    figures = summarize_results(
        {
            "journey-pgcn": build_result(ndcg),
            "journey-two-stage": build_result(ndcg - 0.1),
            "journey-als": build_result(ndcg + 0.01),
        }
    )
    assert "cases" not in figures["journey-als"]["new"]
    sections = format_sections(figures)
    assert "| .4000 | .5000 ±.0250 | −.0100 ±.0020 |" in sections["replay"]
    assert "+25.0% on **new**" in sections["replay"]
    assert "- journey, all: pgcn − ALS is −.0100 ±.0020, significant." in sections["losses"]
    assert "two-stage" not in sections["losses"]


def test_results_on_different_cases_are_refused():
    results = {"journey-pgcn": build_result([0, 1]), "journey-als": build_result([0, 1, 1])}
    with pytest.raises(SystemExit, match="journey-als and pgcn have different cases"):
        summarize_results(results)
