"""What practice.py makes and marks the exercises with. It has the answers, so don't read on."""
