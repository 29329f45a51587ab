"""The routes for users and their API keys."""

from fastapi import APIRouter

from etude.service.routes.guard import CallerDep, Json, ServiceDep
from etude.service.schemas import Name, Rights

router = APIRouter(prefix="/api", tags=["accounts"])


@router.get("/users")
def users(service: ServiceDep, caller: CallerDep) -> dict[str, Rights]:
    caller.require_admin()
    return service.accounts.rights


@router.patch("/users/{name}")
def change_user(service: ServiceDep, caller: CallerDep, name: Name, rights: Rights) -> Rights:
    """Changes a user's rights, and creates the user if need be. Rights left out stay the same."""
    caller.require_admin()
    return service.accounts.set_rights(name, rights.model_dump(exclude_unset=True))


@router.get("/keys")
def keys(service: ServiceDep, caller: CallerDep) -> list[Json]:
    return service.accounts.keys(caller.scope)


@router.post("/keys", status_code=201)
def new_key(service: ServiceDep, caller: CallerDep, user: Name | None = None) -> dict[str, str]:
    """Makes a key, shown only here. Only an admin may, so revoking a lost key is enough."""
    caller.require_admin()
    return service.accounts.new_key(user or caller.name)


@router.delete("/keys/{id}", status_code=204)
def revoke_key(service: ServiceDep, caller: CallerDep, id: str) -> None:
    service.accounts.revoke(id, caller.scope)
