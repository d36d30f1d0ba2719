"""What a server reports about its store."""

import re


def get_health(client):
    """Return the status code of /readyz and the value of pgcn_store_up."""
    [store_up] = re.findall(r"^pgcn_store_up (.*)", client.get("/metrics").text, re.M)
    return client.get("/readyz").status_code, float(store_up)
