"""`python -m pov_prompts`, which is what `torchrun -m` and `accelerate launch -m` start."""

from pov_prompts.cli import main

if __name__ == "__main__":
    main()
