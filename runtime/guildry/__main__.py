from guildry.cli.app import main

main()
