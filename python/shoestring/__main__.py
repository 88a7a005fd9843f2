from shoestring._cli.main import main

main()
