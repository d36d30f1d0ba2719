"""σ is 1 in float32 from 17 on, and in float64 from 37 on."""

import numpy as np
import pytest

from pgcn.model.features.schema import Popularity, get_vector_column
from pgcn.model.ranking.requests import RecommendationRequest
from tests.model.synthetic_catalogs import NOW, MeanEncoder, build_pipeline, score_all_items


@pytest.mark.parametrize("top_logit", [30, 1000])
def test_items_that_sigma_would_tie_keep_the_order_of_their_inner_products(top_logit, monkeypatch):
    pipeline, request = (
        build_pipeline(900, False, has_duplicates=False),
        RecommendationRequest(history=["1", "2"]),
    )
    encode = MeanEncoder.encode

    def encode_with_offset(*arguments):
        encoded = encode(*arguments)
        encoded.vectors[:, get_vector_column(Popularity.CONSTANT)] += top_logit
        return encoded

    monkeypatch.setattr(MeanEncoder, "encode", encode_with_offset)
    items = pipeline.recommend([request], None, NOW)[0]["items"]
    logits = score_all_items(pipeline, request, None)[[int(item["item_id"]) for item in items]]
    assert logits.min() > 17
    assert (np.diff(logits) < 0).all()
    if top_logit < 37:
        assert (np.diff([item["score"] for item in items]) < 0).all()
