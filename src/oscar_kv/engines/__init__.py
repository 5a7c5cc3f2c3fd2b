"""Adapters to the engines that people use. They do no arithmetic of their own."""
