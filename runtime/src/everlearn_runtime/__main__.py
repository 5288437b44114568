from everlearn_runtime.cli import main

main()
