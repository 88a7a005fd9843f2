"""Adds the files that golden/ and refused/ lack: python tests/format/record.py

A file or a pin that exists is never changed, since it is what holds the format still.
"""

import cases
import forge
import reference
import rules
import shoestring
from readers import GOLDEN, LIBRARY, PINS, REFERENCE, REFUSED, base_path, files, pins


def record(path, case):
    if case.base is not None and not base_path(path).exists():
        base_path(path).write_bytes(shoestring.pack(case.base))
    path.write_bytes(case.data)
    print(path.name)


def on_the_bounds(codec):
    """The lone tensors of the rules' good files, which reach where no encoder goes."""
    entries = []
    for name, rule in rules.RULES.items():
        data, base = rule.case(rule.good)
        if name.endswith(".shoe") and base is None:
            match reference.read_packet(data).entries:
                case [entry] if entry.codec == codec:
                    what = name.partition("-")[2].removesuffix(".shoe")
                    head = rules.head(what.encode(), *entry.layout.shape, dtype=entry.layout.dtype)
                    entries.append(head + forge.coded(codec, entry.payload))
    return cases.Case(forge.packet(*entries))


def agreed_pin(path):
    found, wanted = (reader.fingerprint(reader.read_file(path)) for reader in (LIBRARY, REFERENCE))
    if found != wanted:
        raise SystemExit(f"{path.name}: the library and the reference disagree")
    return wanted


def main():
    for folder in GOLDEN, REFUSED:
        folder.mkdir(exist_ok=True)
    for name, make in cases.CASES.items():
        if not (GOLDEN / name).exists():
            record(GOLDEN / name, make(cases.Draw(0)))
    for codec in "lossless", "auto", "relative", "lowrank", "raw":
        if not (path := GOLDEN / f"{codec}-bounds.shoe").exists():
            record(path, on_the_bounds(codec))
    for name, rule in rules.RULES.items():
        if not (REFUSED / name).exists():
            record(REFUSED / name, rule.case(rule.bad))
    PINS.touch()
    known = pins()
    known |= {path.name: agreed_pin(path) for path in files(GOLDEN) if path.name not in known}
    PINS.write_text("".join(f"{name} {known[name]}\n" for name in sorted(known)))


if __name__ == "__main__":
    main()
