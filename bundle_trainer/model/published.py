"""Fetch a published bundle, or published weights. Nothing else in `bt` downloads anything."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bundle_trainer.bundle.contents import absent_weights
from bundle_trainer.errors import BtError, InputError
from bundle_trainer.events import emit
from bundle_trainer.files import require_empty, staged_folder
from bundle_trainer.settings import Settings
from bundle_trainer.settings.values import ON_THE_HUB

_NAME = r"\w[\w.-]*"
_USUAL_FILES = ("model.safetensors", "models/model.pt", "pytorch_model.bin")


def fetch_bundle(name: str, target: Path, version: str | None) -> Path:
    if re.match("https?://", name):
        if version:
            raise InputError("A URL names one version already. Drop --version.")
        source = {"url": name}
    elif version and re.fullmatch(_NAME, name):  # This source also has what predates the zoo's move to the Hub.
        source = {"source": "monaihosting", "name": name, "version": version}
    elif re.fullmatch(f"({_NAME}/)?{_NAME}", name):
        repository = name if "/" in name else f"MONAI/{name}"
        source = {"source": "huggingface_hub", "repo": repository, "version": version or "main"}
    else:
        raise InputError(f"{name!r} names no bundle. Give a name from the model zoo, OWNER/NAME, or a ZIP file's URL.")
    require_empty(target)
    import monai.bundle

    with staged_folder(target, last="configs") as staging:
        with TemporaryDirectory(dir=staging) as scratch:
            with _explained(name), _without_monais_log():
                monai.bundle.download(bundle_dir=scratch, **{"name": "bundle"} | source)
            for entry in _root_within(Path(scratch), name).iterdir():
                entry.rename(staging / entry.name)
        shutil.rmtree(staging / ".cache", ignore_errors=True)  # The Hub's notes of what it has fetched.
        if absent := absent_weights(staging):
            emit(
                "warning", f"The bundle is published without {' and '.join(absent)}. Its large_files.yml has addresses."
            )
    return target


def _root_within(folder: Path, name: str) -> Path:
    configs = min(filter(Path.is_dir, folder.rglob("configs")), key=lambda path: len(path.parts), default=None)
    if configs is None:
        raise InputError(
            f"{name} is no bundle: it has no folder named configs. For weights alone, use --weights hf:REPO."
        )
    return configs.parent


def with_local_weights(settings: Settings) -> Settings:
    """Return the settings with the downloaded file in the place of `--weights hf:REPO[/FILE]`."""
    text = str(settings.weights)
    if not text.startswith(ON_THE_HUB):
        return settings
    if not (parts := re.fullmatch(f"{ON_THE_HUB}({_NAME}/{_NAME})(?:/(.+))?", text)):
        raise InputError(f"--weights cannot be {text!r}. Write it as hf:OWNER/NAME or hf:OWNER/NAME/FILE.")
    from huggingface_hub import errors, hf_hub_download

    names = [parts[2]] if parts[2] else _USUAL_FILES
    with _explained(text):
        unreached = None
        for name in names:
            try:
                return settings.replace(weights=hf_hub_download(parts[1], name))
            except (
                errors.LocalEntryNotFoundError
            ) as error:  # Offline, another of the names may have been fetched before.
                unreached = error
            except errors.EntryNotFoundError:
                continue
        raise unreached or InputError(f"{parts[1]} has no {' or '.join(names)}. Name the file: hf:{parts[1]}/FILE")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from urllib.error import HTTPError

    from huggingface_hub import errors

    from bundle_trainer import failures

    try:
        yield
    except BtError:
        raise
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on its page, and log in with: hf auth login") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{name} was not found. Correct the name, or if it is private: hf auth login") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such version. Correct --version, or drop it for the latest.") from None
    except HTTPError as error:
        asked = "the address" if "://" in name else "the name or --version"
        raise InputError(f"The server answers {error.code} ({error.reason}) for {name}. Correct {asked}.") from None
    except Exception as error:
        cause = " ".join(failures.brief(list(failures.error_chain(error))[-1]).split()).rstrip(".")
        raise BtError(
            f"{name} could not be fetched ({cause}). If this machine is offline, fetch it on another and copy it here."
        ) from None


@contextmanager
def _without_monais_log() -> Iterator[None]:
    """It names the temporary folder, and repeats each error."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("monai.bundle.scripts", "monai.apps.utils")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
