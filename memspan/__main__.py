from memspan.cli.process import run_process

run_process()
