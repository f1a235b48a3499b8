"""The versions of the installed packages."""

from importlib import metadata

from packaging.version import InvalidVersion, Version


def installed(package: str) -> Version | None:
    try:
        return Version(metadata.version(package))
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None


def at_least(package: str, release: str) -> bool:
    version = installed(package)
    return version is not None and version.release >= Version(release).release


TRANSFORMERS_5 = at_least("transformers", "5")
DTYPE_ARGUMENT = "dtype" if TRANSFORMERS_5 else "torch_dtype"
