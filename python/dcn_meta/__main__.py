from dcn_meta.cli import main

main()
