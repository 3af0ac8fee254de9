"""`registry cache`."""

import argparse
from typing import Any

from registry.core import settings
from registry.store import cache_space


def _summary(entries: list[cache_space.Entry]) -> str:
    megabytes = sum(each.nbytes for each in entries) / 1e6
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:.1f} MB"


def _cache(options: argparse.Namespace) -> None:
    root = settings.cache_dir()
    found = cache_space.entries(root)
    print(f"folder   {root}")
    if options.clear:
        print(f"removed  {_summary([each for each in found if cache_space.remove(each)])}")
        if kept := cache_space.entries(root):
            print(f"kept     {_summary(kept)}, in use by running processes")
    else:
        print(f"holds    {_summary(found)}")
        print(f"limit    {settings.cache_limit() / 1e6:g} MB (REGISTRY_CACHE_MB)")


def add_to(commands: Any) -> None:
    command = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    command.set_defaults(run=_cache)
    command.add_argument("--clear", action="store_true", help="remove every entry not in use")
