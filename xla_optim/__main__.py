from xla_optim.tools.cli import main

raise SystemExit(main())
