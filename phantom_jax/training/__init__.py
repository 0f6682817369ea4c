"""The trainer that all methods share: state, step, loop, optimizer and devices."""
