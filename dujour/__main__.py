from dujour.cli.main import main

main()
