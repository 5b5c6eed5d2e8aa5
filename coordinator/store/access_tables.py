"""The tables of API keys and idempotency keys. Neither kind is stored, only its SHA-256."""

from sqlalchemy import BigInteger, Column, Index, LargeBinary, Table, Text

from coordinator.store.tables import Id, metadata

# A revoked key's row stays for good: an installation that has had a key never opens again.
api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Id, primary_key=True),
    Column("digest", LargeBinary, nullable=False),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("max_queued", BigInteger),
    Column("created_at", BigInteger, nullable=False),
    Column("revoked_at", BigInteger),
    Index("api_keys_by_digest", "digest", unique=True),
    Index("api_keys_by_name", "name"),
)

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    Column("digest", LargeBinary, primary_key=True),  # of the owner and the key
    Column("fingerprint", LargeBinary, nullable=False),  # of the request
    Column("made_id", Id, nullable=False),  # the job, batch or file
    Column("expires_at", BigInteger, nullable=False),
    Index("idempotency_keys_by_expiry", "expires_at"),
)
