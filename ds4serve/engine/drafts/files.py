"""What `--draft` means for a model: which trained drafter it gets, if any, and from which file."""

from typing import TypeVar

from ds4serve.errors import UserError
from ds4serve.models.architectures import DRAFTERS, Architecture
from ds4serve.models.drafters.files import has_mtp_block, mtp_header
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile
from ds4serve.weights.sources import headers_of, resolve

S = TypeVar("S", bound=EngineSettings)


def architecture_for(file: ModelFile, settings: EngineSettings) -> Architecture:
    """With its drafter. Of one on the hub, only the header is fetched."""
    may_have_block = file.architecture in DRAFTERS and DRAFTERS[file.architecture][0] is mtp_header
    if not (settings.draft_file or (settings.draft == "auto" and may_have_block and has_mtp_block(file))):
        return Architecture(file)
    try:
        return Architecture(file, headers_of(settings.draft_file) if settings.draft_file else file)
    except UserError as error:
        plain = Architecture(file)  # raises if the fault is the model's
        if settings.draft_file:
            raise UserError(f"--draft: {error}") from None
        plain.notes.append(f"Warning: drafts come only from n-grams, as {error}")  # the model works without its block
        return plain


def with_local_draft(file: ModelFile, settings: S) -> S:
    """The same settings, once a draft file is on this machine. One on the hub is downloaded only if it fits."""
    if not settings.draft_file:
        return settings
    try:
        path = resolve(settings.draft_file, lambda headers: Architecture(file, headers), needs_vocabulary=False)
    except UserError as error:
        raise UserError(f"--draft: {error}") from None
    return settings.model_copy(update={"draft": str(path.absolute())})
