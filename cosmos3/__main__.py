from cosmos3.cli import main

raise SystemExit(main())
