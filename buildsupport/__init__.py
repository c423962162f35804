"""What setup.py and the Makefile need to know about this machine."""
