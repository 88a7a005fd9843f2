"""The library and the reference behind one interface, and the files that both must read."""

from pathlib import Path

import reference
import shoestring

GOLDEN = Path(__file__).parent / "golden"
REFUSED = Path(__file__).parent / "refused"
PINS = GOLDEN / "pins.txt"


def files(folder, suffixes=(".shoe", ".sender", ".publisher")):
    return sorted(path for path in folder.iterdir() if path.suffix in suffixes)


def is_base(path):
    return path.name.endswith(".base.shoe")


def base_path(path):
    return path.with_suffix(".base.shoe")


def pins():
    return dict(line.split() for line in PINS.read_text().splitlines())


def residuals(sender):
    """What is pinned of a `Sender`: each tensor's residual as a vector, zeros included."""
    return {name: residual.values for name, residual in sender.residuals.items()}


def dense(tensors):
    if isinstance(tensors, dict):
        return dict(zip(tensors, dense(list(tensors.values())), strict=True))
    return [x.to_dense() if isinstance(x, shoestring.Sparse) else x for x in tensors]


def errors(corrupt, unsupported, wrong_base):
    """By the first word of a refused file's name."""
    return {"corrupt": corrupt, "unsupported": unsupported, "wrongbase": wrong_base}


class Reader:
    def read_file(self, path):
        beside = base_path(path)
        has_base = path.suffix == ".shoe" and beside.exists()
        base = self.read_file(beside) if has_base else None
        return self.read(path.suffix, path.read_bytes(), base)

    def read(self, suffix, data, base=None):
        """Gives a packet's tensors, a `Sender`'s residuals or a `Publisher`'s replica."""
        if suffix == ".shoe":
            return self.unpack(data, base)
        return self.residuals(data) if suffix == ".sender" else self.replica(data)


class Library(Reader):
    Refused = shoestring.Error
    errors = errors(shoestring.CorruptPacket, shoestring.Unsupported, shoestring.WrongBase)

    def unpack(self, data, base):
        return dense(shoestring.unpack(data, base=base, threads=1))

    def residuals(self, data):
        """A `Sender` shows its residuals only by saving them again."""
        return residuals(reference.load_sender(shoestring.Sender.load(data).save()))

    def replica(self, data):
        return shoestring.Publisher.load(data).replica

    def fingerprint(self, tensors):
        return shoestring.fingerprint(tensors)


class Reference(Reader):
    Refused = reference.Refused
    errors = errors(reference.Corrupt, reference.Unsupported, reference.WrongBase)

    def unpack(self, data, base):
        return reference.unpack(data, base)

    def residuals(self, data):
        return residuals(reference.load_sender(data))

    def replica(self, data):
        return reference.load_publisher(data).replica

    def fingerprint(self, tensors):
        return f"{reference.fingerprint(tensors):016x}"


LIBRARY, REFERENCE = Library(), Reference()
READERS = {"library": LIBRARY, "reference": REFERENCE}


def contents(tensors):
    """All that two readers must agree on, order included."""
    items = tensors.items() if isinstance(tensors, dict) else enumerate(tensors)
    return [(key, x.dtype, x.shape, REFERENCE.fingerprint([x])) for key, x in items]
