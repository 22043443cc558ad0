import platform
from importlib.metadata import PackageNotFoundError, version

_PACKAGES = (
    "memspan",
    "torch",
    "transformers",
    "tokenizers",
    "sentence-transformers",
    "rwkv",
    "openai",
    "numpy",
    "vllm",
)


def get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
