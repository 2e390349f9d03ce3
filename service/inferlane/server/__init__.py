"""The process that speaks the protocol and decides what runs. It runs no model code."""
