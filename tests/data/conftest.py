import json

import pytest
from typer.testing import CliRunner

from minbert_fast.cli import app


@pytest.fixture
def inspect(tmp_path):
    """What `inspect --json` finds in that content, with its notes as one text; or its error."""

    def inspect(content, *flags):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["inspect", str(path), "--json", *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        if result.exit_code:
            assert result.stderr.count("\n") == 1
            return {"error": result.stderr}
        found = json.loads(result.stdout)
        return found | {"notes": "\n".join(found["notes"]).replace(f"{path}: ", "")}

    return inspect
