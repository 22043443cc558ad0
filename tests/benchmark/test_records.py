import pytest

from memspan.benchmark.records import iter_json_records
from memspan.errors import InputError


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1e' + b"9" * 50 + b"}", "exponent is out of range; write it as a string$"),
        (b'{"a": "NaN', "the file is cut off$"),
        (b'{"a": "NaN" 1}', r"not valid JSON in UTF-8 \(.*\)$"),
        (b'{"a": "caf\xe9"}', r"not valid JSON in UTF-8 \(.*\)$"),
        (b'{"a": -Infinity}', "NaN or Infinity, which JSON does not allow: write null$"),
    ],
)
def test_parse_errors_include_the_record_number_and_reason(tmp_path, content, message):
    path = tmp_path / "records.jsonl"
    path.write_bytes(b'{"a": 1}\n' + content)
    with pytest.raises(InputError, match=f"records.jsonl, record 2: .*{message}"):
        list(iter_json_records(path))
