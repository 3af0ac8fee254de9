from registry._commands.cli import main

raise SystemExit(main())
