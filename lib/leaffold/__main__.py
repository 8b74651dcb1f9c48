from leaffold.cli import main

main()
