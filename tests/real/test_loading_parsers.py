"""The Python package's parsers on damaged input. `NEARSIDE_TEST_SEED` and `NEARSIDE_TEST_STEPS` vary it."""

import contextlib
import io
import json
import math
import os
import random
import socket
from pathlib import Path, PurePosixPath

import pytest

from nearside import _batch, _errors, _folder, _socket, _tensor_file

STEPS = int(os.environ.get("NEARSIDE_TEST_STEPS", "3000"))
WORDS = [b"-1", b"0", b"1e9", b"9" * 30, b"null", b"true", b'""', b"[]", b"{}", b"[" * 2000, b"\n", b"\xff", b"../"]


@pytest.fixture
def dice():
    return random.Random(os.environ.get("NEARSIDE_TEST_SEED", "1"))


def damaged(dice, whole):
    for _ in range(STEPS):
        text = whole
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(text) + 1)
            digits = [place for place, byte in enumerate(text) if chr(byte).isdigit()]
            at, cut = (dice.choice(digits), 1) if digits and dice.random() < 0.5 else (at, dice.choice([0, 1, 4, 999]))
            text = (
                text[:at] + dice.choice([*WORDS, b"", b"%d" % dice.randrange(9), dice.randbytes(1)]) + text[at + cut :]
            )
        yield text


def test_a_batch_gives_only_bytes_that_were_sent(dice):
    whole = b'{"status":200,"length":5,"size":9,"etag":"e"}\nab\ncd{"status":404,"length":0,"size":null,"etag":null}\n'
    assert next(_batch.frames(io.BytesIO(whole))) == (200, (b"ab\ncd", (9, "e", None, None)))
    whole = whole.replace(b'"e"', b'"e","last_modified":7,"version_id":"v"')
    expected = [(200, (b"ab\ncd", (9, "e", 7, "v"))), (404, (b"", (0, "", None, None)))]
    assert list(_batch.frames(io.BytesIO(whole))) == expected
    for text in damaged(dice, whole):
        with contextlib.suppress(ValueError):
            for status, got in _batch.frames(io.BufferedReader(io.BytesIO(text))):
                assert (type(status), type(got.version.size), type(got.version.etag)) == (int, int, str)
                assert b"\n" + got.data in text


def test_an_error_names_its_key_whatever_the_document(dice):
    for text in damaged(dice, b'<?xml version="1.0" encoding="UTF-8"?><Error><Code>A1</Code><Key>2</Key></Error>'):
        assert _errors.in_document("b", "k", 403, text).response["Error"]["Key"] == "k"


def test_a_loan_covers_its_object_exactly_and_leaks_no_descriptor(dice, tmp_path):
    whole = b'HTTP/1.1 101 \r\n\r\n{"size":9,"etag":"e"}\n{"length":4,"lent":true}\n{"length":5,"lent":true}\n'
    (tmp_path / "block").write_bytes(bytes(4))
    before, mapped = len(list(Path("/proc/self/fd").iterdir())), 0
    for text in damaged(dice, whole):
        node, job = socket.socketpair()
        with node, job, (tmp_path / "block").open() as block, contextlib.suppress(ValueError):
            for line in text.splitlines(keepends=True):
                socket.send_fds(node, [line], dice.choice([0, 1, 1, 3]) * [block.fileno()])
            node.shutdown(socket.SHUT_WR)
            loan, covered = _socket.Loan(job), 0
            for offset, length, descriptor in loan.pieces():
                assert offset == covered
                assert 0 < length <= (loan.size if descriptor is None else 4)
                covered, mapped = covered + length, mapped + (descriptor is not None)
            loan.close_unclaimed()
            assert covered == loan.size
    assert mapped
    assert len(list(Path("/proc/self/fd").iterdir())) <= before


def test_tensors_lie_within_their_file_and_apart(dice):
    header = {
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [2, 26]},
        "b": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]},
        "c": {"dtype": "I8", "shape": [0, 7], "data_offsets": [26, 26]},
    }
    bits, accepted = {name: max(bits, 8) for name, bits in _tensor_file.DTYPES.values()}, 0
    for text in damaged(dice, json.dumps(header).encode()):
        file = dice.choice(9 * [len(text)] + [dice.getrandbits(64)]).to_bytes(8, "little") + text + bytes(26)
        with contextlib.suppress(ValueError):
            entries, covered = _tensor_file.entries(memoryview(file)), 8 + len(text)
            for entry in entries:
                assert entry.start == covered
                assert math.prod(entry.shape) * bits[entry.dtype] == 8 * (entry.end - entry.start)
                covered = entry.end
            assert covered == len(file)
            accepted += 1
    assert accepted


def test_shards_and_files_stay_in_their_folder(dice):
    for text in damaged(dice, b'{"weight_map": {"a": "1/2", "b": "3"}}'):
        with contextlib.suppress(ValueError):
            assert not any({"..", "/"} & set(PurePosixPath(name).parts) for name in _tensor_file.shards(text).values())
    for _ in range(STEPS):
        names = list({"".join(dice.choices("ab../\0", k=dice.randint(0, 5))) for _ in range(6)})
        files = [name for name, fault in zip(names, _folder.name_faults(names), strict=True) if not fault]
        for name in files:
            assert os.path.normpath(f"/in/{name}") == f"/in/{name}"
            assert "\0" not in name
            assert not any(other.startswith(f"{name}/") for other in files)


def test_a_socket_that_another_user_could_have_made_is_not_trusted(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open/socket").touch()
    (tmp_path / "link").symlink_to("open/socket")
    for mode, is_guarded in ((0o755, True), (0o777, False), (0o775, False), (0o1777, True)):
        (tmp_path / "open").chmod(mode)
        assert _socket.is_guarded(tmp_path / "link") == _socket.is_guarded(tmp_path / "open/socket") == is_guarded
