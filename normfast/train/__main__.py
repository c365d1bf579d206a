from normfast.cli.train import main

main()
