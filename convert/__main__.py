import sys

from jaxllm.cli.main import main

sys.argv.insert(1, "convert")
main()
