from ratatoskr.cli import main

main()
