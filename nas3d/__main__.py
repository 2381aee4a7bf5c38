from nas3d.cli.main import main

main()
