"""Starts the `clefkit` command."""

import gc


def main() -> None:
    # Imports make many objects that live for good. Searching them for garbage only takes time.
    gc.disable()
    from clefkit.cli import app

    gc.freeze()
    gc.enable()
    app.main()


if __name__ == "__main__":
    main()
