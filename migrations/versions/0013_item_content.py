"""An item's description, links and embedding. Attributes of the same names stay as they are."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("items", sa.Column("embedding_width", sa.Integer))
    for name in ("url", "image_url", "description"):
        op.add_column("items", sa.Column(name, sa.Text))
    op.add_column("items", sa.Column("embedding", sa.LargeBinary))
    op.create_index("ix_items_embedding_width", "items", ["embedding_width"])
