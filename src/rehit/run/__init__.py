"""`rehit run` and the pytest plugin: a private gateway for one program, with a store or with cassettes."""
