"""Declarative import profiles: column aliases, vendor exports and recognized cell values.

A field's aliases are listed in tiers of falling priority, separated by `>`. The field's own name
has the highest priority. Two matching columns in one tier are an error.
"""

from collections.abc import Mapping
from typing import NamedTuple

from pgcn.item_attributes import CREATED_AT_ALIASES


class VendorProfile(NamedTuple):
    """The conventions of one platform's export."""

    signatures: tuple[str, ...] = ()  # A file matches if it has all columns of any one.
    aliases: Mapping[str, str] = {}  # These take priority over the general aliases.
    guest_id: str | None = None  # the placeholder user id of guest orders
    separator: str = "|"  # between categories
    inherited_fields: tuple[str, ...] = ()  # set only in the first row of a family
    prefixes_codes: bool = False  # Writes '0012, so that spreadsheets keep leading zeros.


class ImportProfile(NamedTuple):
    """The fields of one record type, events, items or users, and how their columns are named."""

    required: tuple[str, ...]
    aliases: dict[str, str]
    vendors: tuple[VendorProfile, ...]
    time_field: str
    attributes: tuple[str, ...] = ()  # fields that are stored among an item's attributes


_USER_ID_ALIASES = (
    "user visitor_id visitor customer_id customer client_id reviewer_id"
    " > customer_user customer_user_id customer_no customer_number member_id buyer_id"
    " user_pseudo_id"
)
_EMAIL_ALIASES = "email customer_email user_email billing_email email_billing"
_ITEM_ID_ALIASES = "item product_id product movie_id article_id sku stock_code asin"
_SECONDARY_ITEM_ID_ALIASES = (
    "item_sku product_sku variant_sku product_code item_code item_number parent_asin"
)
_ORDER_ID_ALIASES = (
    "order_number order_no order_nr invoice invoice_no invoice_number invoice_id"
    " > transaction_id receipt_id purchase_id"
)
_ORDER_TIME_ALIASES = "purchase_date purchased_at ordered_at order_time transaction_date t_dat"
_QUANTITY_ALIASES = "lineitem_quantity item_quantity product_qty quantity_refund qty_ordered"
_RATING_ALIASES = "overall stars star_rating user_rating review_rating book_rating"

EVENT_PROFILE = ImportProfile(
    required=("user_id", "item_id"),
    aliases={
        "user_id": f"{_USER_ID_ALIASES} > {_EMAIL_ALIASES}",
        "item_id": f"{_ITEM_ID_ALIASES} > lineitem_sku {_SECONDARY_ITEM_ID_ALIASES}"
        " > isbn book_id business_id",
        "type": "event event_type event_name action > interaction_type action_type",
        "timestamp": "time ts date datetime event_time created_at invoice_date order_date"
        f" > event_timestamp unix_review_time unix_time occurred_at date_created"
        f" {_ORDER_TIME_ALIASES} > event_date review_date rated_at",
        "clock_time": "",  # for a timestamp that is only a date
        "value": f"rating quantity qty event_value > {_QUANTITY_ALIASES} {_RATING_ALIASES}",
        "event_id": "",
        "price": "unit_price lineitem_price item_price item_cost product_price",
        "order_id": _ORDER_ID_ALIASES,
        "recommendation_id": "",
        "properties": "",
        "context": "",
        "order_status": "financial_status > status",
        "cancelled_at": "canceled_at",
    },
    vendors=(
        # Shopify's orders
        VendorProfile(("name lineitem_sku", "name lineitem_quantity"), {"order_id": "name"}),
        # WooCommerce's orders, where `item_id` is the number of the order's line
        VendorProfile(
            ("billing_email order_id", "billing_email order_number", "email_billing"),
            {"item_id": "item_sku > sku > item_product_id > product_id"},
            guest_id="0",
        ),
    ),
    time_field="timestamp",
)

USER_PROFILE = ImportProfile(
    required=("user_id",),
    aliases={"user_id": f"{_USER_ID_ALIASES} > id > {_EMAIL_ALIASES}", "attributes": ""},
    vendors=(),
    time_field="",
)

ITEM_PROFILE = ImportProfile(
    required=("item_id",),
    aliases={
        "item_id": f"{_ITEM_ID_ALIASES} id > {_SECONDARY_ITEM_ID_ALIASES}"
        " > isbn book_id business_id",
        "title": "name product_name item_name > product_title item_title",
        "categories": "category genres genre > product_type > product_category > category_name"
        " > google_product_category",
        "available": "in_stock > availability > stock_status > is_available > is_in_stock",
        "attributes": "",
        "deleted": "",
        "description": "product_description > item_description > long_description > body_html"
        " > short_description",
        "url": "product_url > item_url > link > permalink",
        "image_url": "image_link > image_src > product_image_url > image > thumbnail_url",
        "embedding": "embeddings > item_embedding > product_embedding > embedding_vector",
        "price": "variant_price > regular_price > unit_price",
        "brand": "brands > vendor > manufacturer",
        "family": "item_group_id > parent_sku > parent_id",
        "tags": "",
        "created_at": CREATED_AT_ALIASES,
    },
    vendors=(
        # Shopify's products, in the older and the newer layout
        VendorProfile(
            ("handle variant_sku", "handle variant_price", "url_handle"),
            {
                "item_id": "variant_sku sku > handle url_handle",
                "family": "handle url_handle",
                "categories": "type",
                "more_categories": "product_category",
                "published": "published published_on_online_store",
                "status": "status",
                "stock": "variant_inventory_qty inventory_quantity",
                "stock_tracker": "variant_inventory_tracker inventory_tracker",
                "oversell": "variant_inventory_policy continue_selling_when_out_of_stock",
                "image": "image_src product_image_url",
            },
            inherited_fields=(
                *("title", "categories", "more_categories", "brand", "tags"),
                *("published", "status", "image", "description"),
            ),
            prefixes_codes=True,
        ),
        # WooCommerce's products
        VendorProfile(
            ("visibility_in_catalog", "regular_price in_stock"),
            {
                "item_id": "sku > id",
                "family": "parent",
                "published": "published",
                "image_url": "images",
            },
            separator=",",
            inherited_fields=("categories", "brand", "tags", "description", "image_url"),
        ),
    ),
    time_field="created_at",
    attributes=("price", "brand", "family", "tags", "created_at", "stock", "image"),
)

# The event type that a column implies in a file with no type column. The value column goes first.
TYPE_BY_COLUMN = {
    "rating": f"rating {_RATING_ALIASES}",
    "purchase": f"order_id {_ORDER_ID_ALIASES} order_date invoice_date {_ORDER_TIME_ALIASES}"
    f" quantity qty {_QUANTITY_ALIASES} unit_price lineitem_sku order_status order_total",
}
# These fields are read only in a file of orders that has no type column.
ORDER_STATUS_FIELDS = ("order_status", "cancelled_at")
# An order is void if its status has one of VOID_WORDS, unless one of POST_SALE_WORDS precedes it,
# as in "refund failed", or the status has one of QUALIFIER_WORDS.
VOID_WORDS = "refunded returned cancelled canceled voided failed expired draft trash"
POST_SALE_WORDS = "return refund exchange"
QUALIFIER_WORDS = "partial partially partly not"

# Words in a column's name, or in its cells, that suggest a timestamp or a type column.
TIME_WORDS = "time timestamp date datetime ts dt at when day epoch created zeit datum fecha"
TYPE_WORDS = (
    "action activity behavior behaviour interaction verb kind typ aktion rating stars score"
    " purchase purchased bought order invoice quantity qty units sold revenue"
)
TYPE_VALUE_WORDS = "pv pageview viewed clicked checkout fav play watch sale bought"

# The null markers of any column, and those of id columns.
NULLS = ("", "NULL", "\\N", "NaN", "NaT", "N/A", "#N/A", "<NA>", "(null)")
NULL_IDS = (
    *NULLS,
    *("NA", "None", "nil", "undefined", "unknown", "(not set)", "guest", "anonymous", "-", "?"),
    *("#REF!", "#VALUE!", "#NAME?", "[object Object]", "Total", "Grand Total", "Subtotal"),
)
BOOLEAN_WORDS = {True: "true yes y t on 1", False: "false no n f off 0"}
AVAILABILITY = {
    True: "in_stock available limited_availability preorder backorder on_backorder active enabled"
    " unlisted continue",
    False: "out_of_stock sold_out unavailable not_available discontinued inactive disabled"
    " unpublished draft archived deny",
}
# Flag columns, by the availability that a true cell implies. Each may have the prefix `is_`.
SALE_FLAGS = {
    True: "available availability in_stock stock_status active enabled visible for_sale salable",
    False: "sold_out out_of_stock unavailable discontinued inactive disabled archived hidden",
}
# These may also hold a year or a release stage, so only recognized words count in them.
AMBIGUOUS_SALE_FLAGS = "status product_status published"
STOCK_WORDS = "stock inventory quantity qty"
# Digits in these columns are a code, not a number.
CODE_WORDS = "sku gtin ean upc isbn mpn barcode zip postcode phone"
# Unambiguous time zone abbreviations.
UTC_OFFSET_HOURS = {
    "EST": -5,
    "EDT": -4,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
    "JST": 9,
}
UTC_OFFSET_HOURS |= {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
