"""LLaMA-Factory as a script, for launchers that start the processes themselves."""

from llamafactory.train.tuner import run_exp

if __name__ == "__main__":
    run_exp()
