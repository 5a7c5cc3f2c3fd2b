from oscar_kv.cli import main

main()
