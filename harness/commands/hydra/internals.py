"""All that harness takes from Hydra's private modules.

`hydra.main` and `hydra.compose` would not do: they set global state, exit on errors, and let a packaged file hide the
user's file of the same name.
"""

from pathlib import Path

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser

from harness.core.errors import require
from harness.core.paths import shipped

__all__ = ["USER_PROVIDER", "Callbacks", "Hydra", "create_hydra", "get_args_parser"]

USER_PROVIDER = "command-line"


def create_hydra(config_dir: str | None = None, config_path: str | None = None) -> Hydra:
    version.setbase("1.3")
    search_path = create_config_search_path(str(Path(config_path or shipped("conf")).expanduser().resolve()))
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        require(folder.is_dir(), f"--config-dir {config_dir} is not a folder")
        search_path.prepend(USER_PROVIDER, f"file://{folder}", anchor="main")
    return Hydra("harness", ConfigLoaderImpl(search_path))
