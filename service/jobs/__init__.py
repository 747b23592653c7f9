"""The work that is not a request. It runs in one background process for each deployment."""
