"""`python -m read_twice`, which is also how `accelerate launch -m read_twice` starts a command."""

from read_twice.cli.main import main

raise SystemExit(main())
