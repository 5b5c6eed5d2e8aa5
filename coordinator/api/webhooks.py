"""The check on the address that a new batch names for its webhook."""

from collections.abc import Mapping

from fastapi import FastAPI, Request

from coordinator.chores.addresses import Addresses


def allow_webhooks(app: FastAPI, addresses: Addresses) -> None:
    app.state.webhook_addresses = addresses


def check_webhook(request: Request, metadata: Mapping[str, str] | None) -> None:
    addresses: Addresses = request.app.state.webhook_addresses
    addresses.check(metadata)
