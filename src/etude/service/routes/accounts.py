"""Users and keys."""

from typing import Any

from fastapi import APIRouter

from etude.service.routes.guard import Parts, Who
from etude.service.schemas import Name, Rights

router = APIRouter(prefix="/api", tags=["accounts"])


@router.get("/users")
def users(service: Parts, caller: Who) -> dict[str, Rights]:
    caller.require_admin()
    return service.accounts.rights


@router.patch("/users/{name}")
def change_user(service: Parts, caller: Who, name: Name, rights: Rights) -> Rights:
    """Makes the user if need be. Rights that are left out stay as they are."""
    caller.require_admin()
    return service.accounts.change(name, rights.model_dump(exclude_unset=True))


@router.get("/keys")
def keys(service: Parts, caller: Who) -> list[dict[str, Any]]:
    return service.accounts.keys(caller.scope)


@router.post("/keys", status_code=201)
def new_key(service: Parts, caller: Who, user: Name | None = None) -> dict[str, str]:
    """The key is shown only here. Only an admin makes them, so revoking a lost one is enough."""
    caller.require_admin()
    return service.accounts.new_key(user or caller.name)


@router.delete("/keys/{id}", status_code=204)
def revoke_key(service: Parts, caller: Who, id: str) -> None:
    service.accounts.revoke(id, caller.scope)
