"""Run the `loadline` command as `python -m controlplane`."""

from controlplane.cli import main

if __name__ == "__main__":
    main()
