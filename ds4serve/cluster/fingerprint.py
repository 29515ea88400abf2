"""What has to be equal for two replicas to give the same bits."""

from dataclasses import dataclass
from hashlib import blake2b

from ds4serve import __version__
from ds4serve.devices.backends import Kind
from ds4serve.devices.cpu.library import instruction_sets
from ds4serve.devices.cuda.card import find_card
from ds4serve.weights.file import ModelFile

SAMPLE_BYTES = 256


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    device: str
    instruction_set: str
    kv_rounding: str
    version: str


def fingerprint_of(file: ModelFile, kind: Kind, kv_rounding: str) -> Fingerprint:
    instruction_set = "numpy"
    if kind != "reference":
        instruction_set = f"sm_{find_card().capability}" if kind == "cuda" else instruction_sets()[0]
    return Fingerprint(weights_digest(file), kind, instruction_set, kv_rounding, __version__)


def weights_digest(file: ModelFile) -> str:
    """Of the header and a sample of every tensor. It is the same for every copy of the file."""
    digest = blake2b(repr(dict(file.metadata)).encode(), digest_size=8)
    for path in file.paths:
        with path.open("rb", buffering=0) as source:
            for tensor in file.tensors.values():
                if tensor.path == path:
                    source.seek(tensor.offset + tensor.nbytes // 2)
                    digest.update(f"{tensor.name} {int(tensor.type)} {tensor.shape}".encode())
                    digest.update(source.read(min(SAMPLE_BYTES, tensor.nbytes // 2)))
    return digest.hexdigest()
