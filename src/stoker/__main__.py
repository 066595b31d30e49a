from stoker.tools.cli import main

main()
