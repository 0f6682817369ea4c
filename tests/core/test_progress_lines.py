import types

from phantom_jax.core import logging


def test_piped_progress_estimates_the_remaining_time(monkeypatch, capsys):
    clock = types.SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr(logging, "time", clock)
    with logging.enable_logging(), logging.progress_bar("Encoding", 200) as advance:
        for step in range(200):
            seconds = 2 * step
            advance()
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Encoding: 4 of 200, about 7 min left"
    assert 5 < len(lines) < 15
