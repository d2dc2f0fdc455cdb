import sys

from keras_gpubackend.cli import main

if __name__ == "__main__":
    sys.exit(main())
