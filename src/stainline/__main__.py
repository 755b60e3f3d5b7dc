"""`python -m stainline`."""

from stainline.cli import main

if __name__ == "__main__":
    main(prog_name="stainline")
