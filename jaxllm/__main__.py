from jaxllm.cli.main import main

main()
