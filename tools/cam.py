"""The same as `nas3d cam`."""

from nas3d.__main__ import main

if __name__ == "__main__":
    main("cam")
