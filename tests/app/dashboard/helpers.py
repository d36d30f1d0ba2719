import json
import re
from html import unescape

from pgcn.store import registry

ORDERS = """\
Order ID,Customer ID,SKU,Quantity,Order Date
1,ann,<b>mug</b>,2,2024-03-01 10:00
1,ann,pot,1,2024-03-01 10:00
2,bob,,1,2024-03-02 11:00
"""


def extract_item_ids(html):
    return re.findall(r'class="name" href="/dashboard/item\?id=([^"]+)"', html)


def extract_charts(response):
    return [json.loads(data) for data in re.findall(r"data-chart='([^']+)'", response.text)]


def extract_text(response):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def build_validation_metrics(cases, mean, margin):
    """Return a run's `check` metrics, with equal values for the groups `new` and `all`."""
    group_metrics = {
        "cases": cases,
        "model": {"mean": mean, "margin": margin},
        "popular": {"mean": mean / 2, "margin": margin / 2},
    }
    return {
        "steps": cases,
        "new": group_metrics,
        "all": group_metrics | {"own": {"mean": 0.2, "margin": 0.01}},
    }


def republish_model(store, **metrics):
    """Publish the first model as a new version, with `metrics` replacing its own."""
    with store.write() as connection:
        first_run = registry.list_runs(connection)[-1]
        base_metrics = {
            name: first_run.metrics[name] for name in ("warm", "events", "users", "items", "curve")
        }
        version = registry.begin_run(connection, "live", "", 0, 0)
        connection.exec_driver_sql(
            f"INSERT INTO snapshot_chunks SELECT {version}, position, content"
            f" FROM snapshot_chunks WHERE version = {first_run.version}"
        )
        fields = {"digest": first_run.digest, "metrics": base_metrics | metrics}
        registry.finish_run(connection, version, registry.RunStatus.PUBLISHED, **fields)
