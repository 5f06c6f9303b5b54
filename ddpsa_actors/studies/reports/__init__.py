"""One self-contained HTML page for a run, a sweep, a probe or an audit."""
