from xla_optim.cli import main

raise SystemExit(main())
