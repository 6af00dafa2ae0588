"""`python -m paceline`, which is also how torchrun starts it."""

from paceline.cli.main import main

if __name__ == "__main__":
    main()
