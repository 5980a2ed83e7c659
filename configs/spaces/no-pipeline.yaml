pp: 1
