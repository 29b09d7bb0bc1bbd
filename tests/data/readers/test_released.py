import json
from pathlib import Path

from tests.data.readers import released
from tests.harness import needs


@needs("pyarrow", "PIL")
def test_what_the_release_read_gives_the_same_arrays(tmp_path):
    expected = json.loads(Path(released.__file__).with_suffix(".json").read_text())
    assert released.digests(tmp_path) == expected
