"""Container images, unpacked once into the user's cache. skopeo, buildah and umoci do the work."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast
from urllib.parse import urlsplit

from etude.core.errors import DiskFull, SandboxError
from etude.core.paths import cache_folder, expanded
from etude.sandbox.inside.confine import NOBODY
from etude.system import files
from etude.system.http import is_loopback
from etude.system.process import Child, tail_of
from etude.system.scratch import Scratch

TOOL_SECONDS = 3600.0
FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)(?:[ \t]+AS[ \t]+(\S+))?", re.I | re.M)
SHORT_NAME = re.compile(r"(?!localhost/)(?:[\w-]+/)*[\w.-]+(?::[\w.-]+)?(?:@[\w:]+)?")
LAYOUT = "oci:layout:image"
HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"


@dataclass(frozen=True)
class UnpackedImage:
    """An image's files, and the variables and the folder that its programs start with."""

    root: Path
    environment: dict[str, str]
    workdir: str


@asynccontextmanager
async def preparing(name: str) -> AsyncIterator[tuple[Path | None, str]]:
    """Gives an image's archive or Dockerfile, if any, and its key. Errors within will name it.

    `name` is a registry's reference, an archive, a Dockerfile or a folder that has one.
    """
    try:
        path = _local_path(name)
        yield path, await asyncio.to_thread(_key, name, path)
    except (OSError, tarfile.TarError) as error:
        if files.is_full(error):  # The run would go on with only the tasks whose images it has.
            raise DiskFull(
                f"The disk is full, so the image {name} could not be prepared: {error}. Make room, "
                "and the same command carries on."
            ) from error
        raise SandboxError(f"the image {name} could not be prepared: {error}") from error


async def unpacked(name: str) -> UnpackedImage:
    async with preparing(name) as (path, key):
        folder = cache_folder() / "images" / key
        if not folder.exists():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            scratch = Scratch(str(folder.parent))
            try:
                bundle = await _unpack(name, path, scratch.path)
                with suppress(OSError):  # another process has made it meanwhile
                    bundle.rename(folder)
            finally:
                await asyncio.to_thread(scratch.close)
        process = json.loads((folder / "config.json").read_bytes())["process"]
    environment = dict(entry.partition("=")[::2] for entry in process["env"])
    return UnpackedImage(folder / "rootfs", environment, process["cwd"])


def _local_path(name: str) -> Path | None:
    path = expanded(name).absolute()
    if (path / "Dockerfile").is_file():
        return path / "Dockerfile"
    if path.is_file():
        return path
    if name.startswith(("/", ".", "~", "-")) or ".tar" in path.suffixes:
        raise OSError("there is no archive or Dockerfile there")
    return None


def is_dockerfile(path: Path) -> bool:
    is_named = any(word in path.name.lower() for word in ("dockerfile", "containerfile"))
    return is_named and not tarfile.is_tarfile(path)


def _key(name: str, path: Path | None) -> str:
    """A digest of the reference, of the archive, or of the Dockerfile's whole folder."""
    parts: list[object] = [path.name if path else name]
    if path:
        is_built = is_dockerfile(path)
        for file in sorted(path.parent.rglob("*")) if is_built else [path]:
            parts += [str(file.relative_to(path.parent)), file.lstat().st_mode]
            if file.is_file():
                parts.append(_digest(file) if is_built else _remembered_digest(file))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


async def copy(name: str, path: Path | None, scratch: Path, *target: str) -> None:
    """Build or read an image in `scratch`, and copy it to `target`, which is in skopeo's terms."""
    if path and is_dockerfile(path):
        store = "--root", scratch / "store", "--runroot", scratch / "run", "--storage-driver=vfs"
        build = "bud", "--quiet", *bases(path), "--file", path, "--tag", LAYOUT, path.parent
        await run(scratch, "buildah", *store, *build)
        source = [LAYOUT]
    else:
        source = await asyncio.to_thread(_source, name, path, scratch)
    if source != list(target):
        await run(scratch, "skopeo", "--tmpdir", scratch, "copy", "--quiet", *source, *target)


async def _unpack(name: str, path: Path | None, scratch: Path) -> Path:
    """Make a runtime bundle in `scratch`, and return it."""
    await copy(name, path, scratch, LAYOUT)
    await run(scratch, "umoci", "unpack", "--rootless", "--image", "layout:image", "bundle")
    root = scratch.resolve() / "bundle" / "rootfs"
    # Or an ordinary user could neither add to it here, nor ever delete it.
    closed = "-type", "d", "!", "-perm", "-700"
    await run(scratch, "find", root, *closed, "-exec", "chmod", "u+rwx", "{}", ";")
    for folder in (root / each for each in ("proc", "dev", "tmp", "etc")):
        if folder.is_symlink():  # which would lead into the host's files
            raise OSError(f"its /{folder.name} is a link")
        folder.mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc/hosts").unlink(missing_ok=True)
    (root / "etc/hosts").write_text(HOSTS)
    if (apt := root / "etc/apt/apt.conf.d").is_dir() and apt.resolve() == apt:
        (apt / "00only-user").unlink(missing_ok=True)
        (apt / "00only-user").write_text('APT::Sandbox::User "root";\n')
    if os.getuid() == 0:
        await run(scratch, "chown", "-RhP", f"{NOBODY}:{NOBODY}", root)
    return root.parent


def bases(dockerfile: Path) -> list[str]:
    """Arguments that find `FROM owner/name` where Docker would. buildah has no default registry."""
    lines = FROM.findall(dockerfile.read_text(errors="replace"))
    stages = {"scratch", *(stage for _, stage in lines)}
    names = {name for name, _ in lines if name not in stages and SHORT_NAME.fullmatch(name)}
    return [f"--build-context={name}=docker://docker.io/{name}" for name in sorted(names)]


def is_local(reference: str) -> bool:
    """As in Docker, a registry on loopback needs no TLS."""
    return is_loopback(urlsplit("docker://" + reference.removeprefix("docker://")).hostname or "")


def _digest(file: Path) -> str:
    with file.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


def _remembered_digest(archive: Path) -> str:
    """An archive may be gigabytes, so it is read again only once it has been touched."""
    status = archive.stat()
    state = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
    note = cache_folder() / "images" / "digests" / state
    with suppress(OSError):
        return os.readlink(note)
    digest = _digest(archive)
    with suppress(OSError):  # another process has noted it meanwhile
        note.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        note.parent.mkdir(exist_ok=True)
        note.symlink_to(digest)
    return digest


def _source(name: str, archive: Path | None, scratch: Path) -> list[str]:
    """skopeo's arguments for an image."""
    if archive:
        with tarfile.open(archive) as tar:
            is_dockers = "manifest.json" in map(os.path.normpath, tar.getnames())
            # A plain copy: skopeo fails on some compressed ones, and cuts a path at its colon.
            with (scratch / "archive").open("wb") as plain:
                tar.fileobj.seek(0)
                shutil.copyfileobj(cast(IO[bytes], tar.fileobj), plain)
        return ["docker-archive:archive" if is_dockers else "oci-archive:archive"]
    reference = "docker://" + name.removeprefix("docker://")
    return ["--src-tls-verify=false", reference] if is_local(reference) else [reference]


async def run(scratch: Path | None, program: str, *arguments: object) -> list[str]:
    """The last lines that a tool printed. If it fails, they are in an `OSError`."""
    if not shutil.which(program):
        raise OSError(f"there is no {program} on PATH. Install it: `apt install {program}`")
    environment = os.environ | ({"TMPDIR": str(scratch)} if scratch else {})
    command = [program, *map(str, arguments)]
    with _log_file() as log, Child(command, output=log, env=environment, cwd=scratch) as child:
        with suppress(TimeoutError):
            async with asyncio.timeout(TOOL_SECONDS):
                while child.status is None:
                    await asyncio.sleep(0.02)
        if child.status is None:
            raise OSError(f"{program} took over {TOOL_SECONDS:.0f} s")
        lines = tail_of(log).decode(errors="replace").strip().splitlines()
        if child.status:
            raise OSError(f"{program} failed: {' '.join(lines[-3:])[-600:]}")
        return lines


def _log_file() -> IO[bytes]:
    """In memory where it can be, or a tool could not say that the disk is full."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("log"), "rb+")
    return tempfile.TemporaryFile()
