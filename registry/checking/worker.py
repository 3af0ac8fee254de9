"""The process that runs the cases. It names each one before it starts, in case it is the last."""

import json
import pickle
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from registry.checking.cases import Checker
from registry.checking.catalogue import Case
from registry.core.errors import BuildError, RegistryError
from registry.core.keys import Key
from registry.dispatch.op import Op

SECONDS_A_CASE = 120  # with its compile


def run(op: Op, keys: Sequence[Key], only: Case | None, note: Callable[..., object]) -> None:
    """Notes each case that starts, each key that is done, and a key's first failure."""
    checker = Checker(op)
    for position, key in enumerate(keys):
        applied = False
        for case in [only] if only else checker.cases(key):
            note(started=str(case))
            try:
                applied |= checker.run(case)
            except RegistryError as error:
                note(failed=str(case), problem=str(error))
                if isinstance(error, BuildError):
                    return
                break
        else:
            note(done=position, applied=applied)


def main() -> None:
    folder = Path(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with (folder / "notes").open("w", buffering=1) as notes:

        def note(**fields: Any) -> None:
            signal.alarm(SECONDS_A_CASE)
            print(json.dumps(fields), file=notes)

        op, keys, only = pickle.loads((folder / "work").read_bytes())
        run(op, keys, only, note)


if __name__ == "__main__":
    main()
