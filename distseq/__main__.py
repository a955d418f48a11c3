from distseq.cli import main

main()
