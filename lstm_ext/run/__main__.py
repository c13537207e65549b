from lstm_ext.run.launcher import main

main()
