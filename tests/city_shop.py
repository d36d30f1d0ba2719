"""A shop in which visitors mostly view the hotels of their city, so that context helps."""

import random

from tests.shop import START_TIME

CITIES = [f"city{number}" for number in range(12)]
HOTELS_PER_CITY = 15


def build_city_events(is_city_useful=True):
    """Beside `city`, each context has a random `device` and a `visit` unique to the user."""
    rng, events = random.Random(0), []
    for user in range(2200):
        city = rng.choice(CITIES)
        context = {"city": city, "device": rng.choice("abc"), "visit": f"visit-{user}"}
        for step in range(2):
            hotel_city = city if is_city_useful else rng.choice(CITIES)
            events.append(
                {
                    "user_id": f"user-{user}",
                    "item_id": f"{hotel_city}-{rng.randrange(HOTELS_PER_CITY)}",
                    "timestamp": START_TIME + 600 * user + 60 * step,
                    "context": context,
                }
            )
    return events
