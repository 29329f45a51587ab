"""Alembic runs this, on the connection that `Database` gives it."""

from alembic import context

from etude.service.store.tables import Base

connection = context.config.attributes["connection"]
context.configure(connection, target_metadata=Base.metadata, render_as_batch=True)
context.run_migrations()
