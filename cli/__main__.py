"""`python -m explorank.cli`."""

from explorank.cli.main import main

if __name__ == "__main__":
    main()
