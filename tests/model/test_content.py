"""Directions from content, on synthetic directions in clusters, without a training run."""

import numpy as np
import pytest

from pgcn.model.data.dataset import EventColumns, build_dataset
from pgcn.model.data.item_content import reduce_embedding
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.features.content import (
    MAX_DESCRIPTION_WORDS,
    extract_description_words,
    extract_id_prefixes,
)
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.recipes.live.content_encoder import ContentEncoder
from pgcn.model.recipes.live.content_features import ContentFeatures
from pgcn.model.recipes.live.user_layer import WIDTH, normalize_vectors

ITEM_COUNT, CLUSTER_COUNT, COLD_COUNT = 300, 10, 30
BOILERPLATE = "<p>Free returns within thirty days.</p>"


class Catalog:
    """Items whose ids do not reveal their cluster. The last COLD_COUNT have no events."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.ids = sorted(self.random.bytes(6).hex() for _ in range(ITEM_COUNT))
        self.clusters = self.random.integers(CLUSTER_COUNT, size=ITEM_COUNT)
        self.centers = self.draw_directions(CLUSTER_COUNT)
        self.counts = np.where(np.arange(ITEM_COUNT) < ITEM_COUNT - COLD_COUNT, 200, 0)
        self.directions = normalize_vectors(
            self.centers[self.clusters] + 0.5 * self.draw_directions(ITEM_COUNT)
        )
        self.directions[self.counts == 0] = 0

    def draw_directions(self, count, width=WIDTH):
        return normalize_vectors(self.random.standard_normal((count, width), np.float32))

    def draw_embeddings(self, width, signal=1):
        """Like those of text models, these have a large common component."""
        centers = signal * self.draw_directions(CLUSTER_COUNT, width)[self.clusters]
        noise = self.draw_directions(ITEM_COUNT, width) + 5 * self.draw_directions(1, width)
        return [vector.tobytes() for vector in centers + noise]

    def draw_descriptions(self, signal=1):
        words = self.random.integers(200, size=(ITEM_COUNT, 5))
        return [
            f"{BOILERPLATE} topic{signal * cluster} " + " ".join(f"word{word}" for word in row)
            for cluster, row in zip(self.clusters, words, strict=True)
        ]

    def fit(self, **columns):
        """Return the updated directions, the snapshot's arrays and the items' contents."""
        contents = [
            CatalogItem(item_id, **{name: cells[row] for name, cells in columns.items()})
            for row, item_id in enumerate(self.ids)
        ]
        contents = [item.extract_content() for item in contents]
        cells = ([cell] * ITEM_COUNT for cell in ("view", 0, None, None))
        dataset, _ = build_dataset([EventColumns(self.ids, self.ids, *cells)], contents)
        directions = self.directions.copy()
        arrays = ContentFeatures(dataset, self.counts).update_directions(directions, self.counts)
        return directions, arrays, contents

    def measure_accuracy(self, directions, rows=slice(-COLD_COUNT, None)):
        return np.mean((directions[rows] @ self.centers.T).argmax(axis=1) == self.clusters[rows])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [None, 32, 1536])
def test_description_or_embedding_gives_same_direction_in_training_and_serving(seed, width):
    catalog = Catalog(seed)
    if width:
        directions, arrays, contents = catalog.fit(embedding=catalog.draw_embeddings(width))
    else:
        directions, arrays, contents = catalog.fit(description=catalog.draw_descriptions())
    assert catalog.measure_accuracy(directions) == 1
    served = ContentEncoder(arrays).compute_directions(contents[-COLD_COUNT:])
    np.testing.assert_allclose(served, directions[-COLD_COUNT:], atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_random_embeddings_and_uninformative_descriptions_change_nothing(seed):
    catalog = Catalog(seed)
    titles = [f"topic{cluster}" for cluster in catalog.clusters]
    expected = catalog.fit(title=titles)[0]
    for descriptions in ([BOILERPLATE] * ITEM_COUNT, catalog.draw_descriptions(signal=0)):
        embeddings = catalog.draw_embeddings(64, signal=0)
        actual = catalog.fit(title=titles, description=descriptions, embedding=embeddings)[0]
        np.testing.assert_array_equal(actual, expected)


def test_uninformative_titles_leave_trained_directions_unchanged():
    catalog = Catalog(0)
    catalog.counts[:50] = 1
    directions = catalog.fit(title=catalog.draw_descriptions(signal=0))[0]
    np.testing.assert_allclose(directions[:50], catalog.directions[:50], atol=1e-3)


def test_content_corrects_items_with_few_events_but_not_those_with_many():
    catalog, rare, frequent = Catalog(0), slice(20), slice(20, 25)
    catalog.directions[:25] = catalog.draw_directions(25)
    catalog.counts[rare], catalog.counts[frequent] = 2, 2000
    directions = catalog.fit(embedding=catalog.draw_embeddings(32))[0]
    assert catalog.measure_accuracy(directions, rare) == 1
    assert (directions * catalog.directions)[frequent].sum(axis=1).min() > 0.99


def test_id_prefixes_are_used_only_where_they_predict_directions():
    catalog = Catalog(0)
    titles = ["thing"] * ITEM_COUNT
    assert "content/ids/vectors" not in catalog.fit(title=titles)[1]
    ids = [f"{row % 7}{cluster}-{row}" for row, cluster in enumerate(catalog.clusters)]
    order = np.argsort(ids)
    catalog.ids, catalog.clusters = sorted(ids), catalog.clusters[order]
    catalog.counts, catalog.directions = catalog.counts[order], catalog.directions[order]
    assert catalog.measure_accuracy(catalog.fit(title=titles)[0], catalog.counts == 0) > 0.8
    assert not set(extract_id_prefixes("sku-20")) & set(extract_id_prefixes("sku-200"))


def test_embedding_of_another_width_or_of_zeros_gives_no_direction():
    catalog = Catalog(0)
    encoder = ContentEncoder(catalog.fit(embedding=catalog.draw_embeddings(32))[1])
    vectors = np.ones(33, np.float32), np.zeros(32, np.float32)
    items = [CatalogItem(str(len(v)), embedding=v.tobytes()).extract_content() for v in vectors]
    assert not encoder.compute_directions(items).any()


@pytest.mark.parametrize("count", [1, 2, ITEM_COUNT])
def test_identical_embeddings_give_finite_directions(count):
    embeddings = [np.ones(4, np.float32).tobytes()] * count + [None] * (ITEM_COUNT - count)
    assert np.isfinite(Catalog(0).fit(embedding=embeddings)[0]).all()


def test_reduced_embedding_does_not_depend_on_scale():
    vector = np.random.default_rng(0).uniform(-1, 1, 1000).astype(np.float32)
    np.testing.assert_allclose(reduce_embedding(vector * 3e38), reduce_embedding(vector), atol=1e-6)


def test_markup_is_not_among_description_words():
    html = (
        '<DIV class="rte"><style>p { color: red }</style><!-- draft > old -->Tea&nbsp;&amp; '
        "<b>caf&eacute;</b><br/>mug &lt;span&gt;blue&lt;/span&gt; https://shop.example/size "
        f"&#{'9' * 5000}; 1 < 2 tall > wide <script>track()"
    )
    assert extract_description_words(html) == ["tea", "café", "mug", "blue", "tall", "wide"]
    words = " ".join(f"word{index}" for index in range(1000))
    assert len(extract_description_words(words)) == MAX_DESCRIPTION_WORDS


def test_format_2_arrays_give_the_normalized_sum_of_feature_vectors():
    names = Vocabulary.from_ids(["word:tea", "word:mug", "word:red"])
    arrays = {f"features/{name}": array for name, array in vars(names).items()}
    arrays["feature_vectors"] = vectors = Catalog(0).draw_directions(3)
    actual = ContentEncoder(arrays).compute_directions(
        [CatalogItem("a", "Red tea").extract_content()]
    )
    np.testing.assert_allclose(actual[0], normalize_vectors(vectors[0] + vectors[2]), atol=1e-6)
