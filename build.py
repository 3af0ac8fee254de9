"""The build-time step. Run `python build.py --help`."""

from registry._commands.build import main

if __name__ == "__main__":
    raise SystemExit(main())
