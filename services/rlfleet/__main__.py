from rlfleet.cli.main import main

main()
