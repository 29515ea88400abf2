"""`python -m ds4serve`."""

from ds4serve.cli.main import main

raise SystemExit(main())
